//! Reads `functions.txt`, from which every function of every library's interface is served.

use crate::dialect::{Handle, Kind, dialect};
use crate::errors::Outcome;
use crate::words::{Args, Word};
use crate::{
    attributes, calls, collectives, comms, completion, datatypes, errors, files, fortran, general, lifecycle, messages,
    ops, partitioned, sessions, windows,
};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub const BRIEF: usize = 8;
pub const MAX_NAMED: usize = 3;

pub type Handler = fn(&'static Function, &Args) -> Outcome;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Param {
    Int,
    /// An `int`, or in a large-count form an `MPI_Count`.
    Count,
    /// An `MPI_Aint`, `MPI_Offset` or `MPI_Count`.
    Wide,
    /// An address that means the same in C and in Fortran.
    Pointer,
    /// Something that does not, so that the library's own Fortran binding is kept.
    Own,
    /// An address that may be `MPI_BOTTOM` or `MPI_IN_PLACE`.
    Buffer,
    String,
    /// One status, or several.
    Status,
    Weights,
    /// Places in the array of requests, which Fortran counts from 1. The parameter before `Indices` counts them.
    Index,
    Indices,
    /// As many as the first parameter says.
    Requests,
    In(Kind),
    /// The address for a new handle.
    Out(Kind),
    /// The address of a handle.
    Ref(Kind),
    /// So many bytes for each of as many numbers as a parameter says. A large-count form has 8 for `None`, others 4.
    Numbers(Option<usize>, usize),
    Handles(Kind, Length),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length {
    Param(usize),
    /// Those of the communicator: its ranks, or its neighbours in either direction.
    Peers,
    Sources,
    Targets,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Blocking,
    Immediate,
    Persistent,
}

pub struct Function {
    /// As C has it.
    pub name: String,
    /// Nothing if the program's own copy of the library serves it.
    pub handler: Option<Handler>,
    pub params: Vec<Param>,
    /// The places of the handles that are passed by value, and of what else the guest cannot take as it is.
    pub by_value: Vec<(usize, Kind)>,
    pub by_address: Vec<usize>,
    /// The places of its arrays of handles, and of what a Fortran caller gets back in another form than C has.
    pub arrays: Vec<usize>,
    pub results: Vec<usize>,
    /// The first communicator, window or file: collective calls are counted on it, and errors raised.
    pub subject: Option<(usize, Param)>,
    /// The places of its first two buffers.
    pub buffers: Option<[usize; 2]>,
    pub form: Form,
    pub is_large: bool,
    /// It has at most [`BRIEF`] parameters, [`MAX_NAMED`] that are `by_value`, and none that is `by_address`.
    pub is_brief: bool,
    /// Whether it is called through Open MPI's Fortran binding.
    pub is_fortran: bool,
    /// Whether its result is an error code, and it needs MPI to be running.
    pub returns_code: bool,
    pub takes_info: bool,
    /// Its address in the program's own copy of the library, and the code that was there.
    pub replaced: Option<(u64, [u8; 10])>,
    real: AtomicUsize,
}

fn handler(name: &str) -> Option<Handler> {
    macro_rules! handlers {
        ($($module:ident: $($handler:ident)*;)*) => {
            match name {
                $($(stringify!($handler) => $module::$handler,)*)*
                "host" => return None,
                _ => panic!("there is no handler `{name}`"),
            }
        };
    }
    Some(handlers! {
        attributes: create_keyval free_keyval set_proxies set_attr get_attr delete_attr;
        calls: local value blocking setting change_info free unsavable;
        collectives: collective shared_setting set_hints close;
        comms: duplicate_comm derive_comm assemble_comm disconnect rank size;
        completion: complete get_status complete_all complete_any complete_some start cancel free_request;
        datatypes: named_type duplicate_type get_contents;
        errors: add_error create_errhandler set_errhandler get_errhandler call_errhandler;
        files: open_file delete_file resize_file set_view get_view get_amode io all_io register_datarep;
        fortran: to_fortran from_fortran;
        general: start_general complete_general general_in_fortran;
        lifecycle: init abort finalize initialized finalized query_thread is_thread_main wtime wtick add_addresses control_profiling alloc_mem free_mem;
        messages: send buffered_send synchronous_send receive sendrecv sendrecv_replace probe receive_matched
            attach_buffer detach_buffer flush_buffer;
        ops: create_op;
        partitioned: partitioned ready arrived;
        sessions: open_session;
        windows: create_window allocate_window allocate_shared shared_query attach detach fence open_epoch close_epoch
            lock unlock sync access;
    })
}

fn kind(name: &str) -> Kind {
    use Kind::*;
    let kinds = [Comm, Type, Group, Op, Info, Win, File, Errhandler, Request, Message, Session];
    let names = ["comm", "type", "group", "op", "info", "win", "file", "errhandler", "request", "message", "session"];
    kinds[names.iter().position(|known| *known == name).unwrap_or_else(|| panic!("there is no parameter `{name}`"))]
}

fn param(word: &str) -> Param {
    if let Some((elements, length)) = word.strip_suffix(']').and_then(|word| word.split_once("s[")) {
        return match (elements, length, length.parse()) {
            ("int", _, Ok(length)) => Param::Numbers(Some(4), length),
            ("wide", _, Ok(length)) => Param::Numbers(Some(8), length),
            ("count", _, Ok(length)) => Param::Numbers(None, length),
            (_, _, Ok(length)) => Param::Handles(kind(elements), Length::Param(length)),
            (_, "sources", _) => Param::Handles(kind(elements), Length::Sources),
            (_, "targets", _) => Param::Handles(kind(elements), Length::Targets),
            _ => Param::Handles(kind(elements), Length::Peers),
        };
    }
    match (word, word.split_at(1)) {
        ("int", _) => Param::Int,
        ("count", _) => Param::Count,
        ("wide", _) => Param::Wide,
        ("ptr", _) => Param::Pointer,
        ("own", _) => Param::Own,
        ("buf", _) => Param::Buffer,
        ("str", _) => Param::String,
        ("status", _) => Param::Status,
        ("weights", _) => Param::Weights,
        ("index", _) => Param::Index,
        ("indices", _) => Param::Indices,
        ("requests", _) => Param::Requests,
        (_, ("&", name)) => Param::Out(kind(name)),
        (_, ("*", name)) => Param::Ref(kind(name)),
        (name, _) => Param::In(kind(name)),
    }
}

/// Every function in every form. A library has only some of them. Where a name comes twice, the later one holds.
pub fn functions() -> Vec<Function> {
    let (mut derived, mut listed) = (Vec::new(), Vec::new());
    for line in include_str!("functions.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let words: Vec<&str> = line.split(' ').collect();
        let (class, name) = (words[0], words[1]);
        let params: Vec<Param> =
            words[2..].iter().filter(|word| !word.starts_with('+')).map(|word| param(word)).collect();
        let without_status = || params.iter().copied().filter(|param| *param != Param::Status);
        let request = Param::Out(Kind::Request);
        let mut forms = vec![(name.to_owned(), Form::Blocking, params.clone())];
        if words.contains(&"+i") {
            let immediate =
                name.strip_prefix("File_").map_or(format!("I{}", name.to_lowercase()), |rest| format!("File_i{rest}"));
            forms.push((immediate, Form::Immediate, without_status().chain([request]).collect()));
        }
        if words.contains(&"+p") {
            let info = (class == "collective").then_some(Param::In(Kind::Info));
            let params: Vec<Param> = without_status().chain(info).chain([request]).collect();
            // Open MPI 4 has persistent collectives as an extension.
            forms.extend(info.map(|_| (format!("MPIX_{name}_init"), Form::Persistent, params.clone())));
            forms.push((format!("{name}_init"), Form::Persistent, params));
        }
        for (name, form, params) in forms {
            let name = if name.starts_with("MPI") { name } else { format!("MPI_{name}") };
            derived.push(Function::new(format!("{name}_c"), class, form, params.clone()));
            listed.push(Function::new(name, class, form, params));
        }
    }
    derived.into_iter().chain(listed).collect()
}

impl Function {
    pub fn new(name: String, class: &str, form: Form, params: Vec<Param>) -> Self {
        let numbered = || params.iter().copied().enumerate();
        let is_subject = |param: &Param| matches!(param, Param::In(kind) | Param::Ref(kind) if matches!(kind, Kind::Comm | Kind::Win | Kind::File | Kind::Session));
        let by_value = |(place, param)| if let Param::In(kind) = param { Some((place, kind)) } else { None };
        let by_value = Vec::from_iter(numbered().filter_map(by_value));
        let is_by_address = |param: &Param| matches!(param, Param::Ref(_) | Param::Handles(..) | Param::Weights);
        let places = |wanted: fn(&Param) -> bool| {
            numbered().filter(|(_, param)| wanted(param)).map(|(place, _)| place).collect()
        };
        let mut buffers = numbered().filter(|(_, param)| *param == Param::Buffer).map(|(place, _)| place);
        Self {
            buffers: buffers.next().zip(buffers.next()).map(Into::into),
            handler: handler(class),
            by_address: places(is_by_address),
            arrays: places(|param| matches!(param, Param::Requests | Param::Handles(..))),
            results: places(|param| {
                matches!(param, Param::Ref(_) | Param::Out(_) | Param::Requests | Param::Index | Param::Indices)
            }),
            subject: numbered().find(|(_, param)| is_subject(param)),
            is_large: name.ends_with("_c"),
            is_brief: params.len() <= BRIEF && by_value.len() <= MAX_NAMED && !params.iter().any(is_by_address),
            is_fortran: false,
            takes_info: params.iter().any(|param| matches!(param, Param::In(Kind::Info) | Param::Ref(Kind::Info))),
            replaced: None,
            returns_code: ![
                "value",
                "wtime",
                "add_addresses",
                "wtick",
                "initialized",
                "finalized",
                "to_fortran",
                "from_fortran",
            ]
            .contains(&class),
            real: AtomicUsize::new(0),
            by_value,
            name,
            params,
            form,
        }
    }

    pub fn copy(&self, is_fortran: bool) -> Self {
        Self {
            name: self.name.clone(),
            params: self.params.clone(),
            by_value: self.by_value.clone(),
            by_address: self.by_address.clone(),
            arrays: self.arrays.clone(),
            results: self.results.clone(),
            is_fortran,
            real: AtomicUsize::new(self.real().0),
            ..*self
        }
    }

    /// Its address in the guest.
    #[inline(always)]
    pub fn real(&self) -> Word {
        Word(self.real.load(Relaxed))
    }

    pub fn set_real(&self, address: Word) {
        self.real.store(address.0, Relaxed);
    }

    /// The value of a parameter that is a [`Param::Count`].
    #[inline(always)]
    pub fn count(&self, word: Word) -> i64 {
        if self.is_large { word.wide() } else { word.int().into() }
    }

    /// Writes a result that is one.
    pub fn write_count(&self, place: Word, count: i64) {
        if self.is_large { place.write(count) } else { place.write(count as i32) }
    }

    /// The kind and value of a handle that is passed at `place`, by value or by address.
    #[inline(always)]
    pub fn handle(&self, args: &Args, place: usize) -> (Kind, Handle) {
        match self.params[place] {
            Param::In(kind) => (kind, dialect().handle(kind, args[place])),
            Param::Ref(kind) | Param::Out(kind) if args[place].is_null() => (kind, dialect().null(kind)),
            Param::Ref(kind) | Param::Out(kind) => (kind, dialect().read(kind, args[place], 0)),
            _ => unreachable!("{} has no handle there", self.name),
        }
    }

    #[inline(always)]
    pub fn subject(&self, args: &Args) -> (Kind, Handle) {
        match self.subject {
            Some((place, Param::In(kind))) => (kind, dialect().handle(kind, args[place])),
            Some((place, _)) => self.handle(args, place),
            None => (Kind::Comm, dialect().world),
        }
    }

    /// Calls the guest's, from [inside](crate::guest::inside). Arguments that have just been written are read one by one.
    #[inline(always)]
    pub fn call(&self, args: &[Word]) -> Word {
        match args.first_chunk::<BRIEF>().filter(|_| args.len() == BRIEF || self.params.len() <= BRIEF) {
            Some(few) => self.real().call(&few.each_ref().map(Word::fresh)),
            None => self.real().call(args),
        }
    }

    pub fn last(&self) -> usize {
        self.params.len() - 1
    }

    pub fn place(&self, wanted: Param) -> Option<usize> {
        self.params.iter().position(|param| *param == wanted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forms_are_derived_from_one_line() {
        let all = functions();
        let params =
            |name: &str| all.iter().rfind(|function| function.name == name).map(|function| function.params.len());
        assert_eq!(["MPI_Recv", "MPI_Irecv_c", "MPI_Recv_init", "MPI_Bcast_init"].map(params), [Some(7); 4]);
        assert_eq!(["MPI_File_iread_at_all", "MPI_Type_get_envelope_c"].map(params), [Some(6); 2]);
        assert!(
            all.iter().all(|function| function.params.len() < crate::words::MAX_ARGS && function.arrays.len() <= 2)
        );
    }
}
