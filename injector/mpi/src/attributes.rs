//! Attributes and their keys. The guest never hears of them, except to tell the predefined ones.

use crate::dialect::{Handle, Kind, dialect};
use crate::errors::{Fault, Outcome, SUCCESS, check};
use crate::gate::{Gate, enter};
use crate::table::Function;
use crate::words::{Args, Word, words};
use crate::{fortran, guest};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// Beyond every library's predefined keys, and short of MPICH's invalid one.
const FIRST_KEY: i32 = 1 << 24;

#[derive(Default)]
pub struct Attributes {
    keys: FxHashMap<i32, Rc<Key>>,
    count: i32,
    /// Oldest first.
    lists: FxHashMap<Handle, Vec<Attribute>>,
    /// Where the values of predefined attributes lie, for a program that keeps their addresses.
    predefined: FxHashMap<(Handle, i32), Box<Word>>,
}

#[derive(Clone, Copy)]
struct Key {
    number: i32,
    kind: Kind,
    copy: Word,
    delete: Word,
    extra: Word,
    language: Language,
}

#[derive(Clone, Copy)]
enum Language {
    C,
    Fortran,
    /// MPICH's bindings give functions that call those of their own language.
    Proxied {
        copy: Word,
        delete: Word,
    },
}

/// How a value was set or is asked for, with MPICH's numbers for that.
#[derive(Clone, Copy, PartialEq)]
enum Width {
    Pointer = 0,
    Address = 1,
    Integer = 3,
}

struct Attribute {
    key: Rc<Key>,
    width: Width,
    /// C is given the address of what Fortran has set.
    value: Box<Word>,
}

fn as_seen(value: &Word, stored: Width, wanted: Width) -> Word {
    if wanted == Width::Pointer && stored != Width::Pointer { value.into() } else { *value }
}

fn width(function: &Function, args: &Args) -> Width {
    match (function.name.starts_with("MPII_"), args[function.last()].int(), function.is_fortran) {
        (true, 1, _) => Width::Address,
        (true, 3, _) => Width::Integer,
        (false, _, true) if function.name.starts_with("MPI_Attr_") => Width::Integer,
        (false, _, true) => Width::Address,
        _ => Width::Pointer,
    }
}

fn no_such_key() -> Fault {
    dialect().errors.keyval.into()
}

impl Attributes {
    /// A key that has been freed lasts as long as its attributes.
    fn key(&self, kind: Kind, handle: Handle, number: i32) -> Result<Rc<Key>, Fault> {
        let in_use =
            || self.lists.get(&handle)?.iter().map(|attribute| &attribute.key).find(|key| key.number == number);
        self.keys.get(&number).or_else(in_use).filter(|key| key.kind == kind).cloned().ok_or_else(no_such_key)
    }

    fn find(&self, handle: Handle, number: i32) -> Option<&Attribute> {
        self.lists.get(&handle)?.iter().find(|attribute| attribute.key.number == number)
    }
}

pub fn create_keyval(function: &'static Function, args: &Args) -> Outcome {
    let attributes = &mut enter().attributes;
    let kinds = [("MPI_Type", Kind::Type), ("MPI_Win", Kind::Win)];
    let kind =
        kinds.into_iter().find(|(start, _)| function.name.starts_with(start)).map_or(Kind::Comm, |(_, kind)| kind);
    let (number, language) =
        (FIRST_KEY + attributes.count, if function.is_fortran { Language::Fortran } else { Language::C });
    attributes.count += 1;
    attributes
        .keys
        .insert(number, Rc::new(Key { number, kind, copy: args[0], delete: args[1], extra: args[3], language }));
    args[2].write(number);
    SUCCESS
}

pub fn free_keyval(_: &'static Function, args: &Args) -> Outcome {
    let (attributes, number) = (&mut enter().attributes, args[0].read());
    // MPICH lets a key be freed twice.
    if attributes.keys.remove(&number).is_none() && !(FIRST_KEY..FIRST_KEY + attributes.count).contains(&number) {
        return Err(no_such_key());
    }
    args[0].write(dialect().invalid_keyval);
    SUCCESS
}

pub fn set_proxies(_: &'static Function, args: &Args) -> Outcome {
    let language = Language::Proxied { copy: args[1], delete: args[2] };
    _ = enter().attributes.keys.get_mut(&args[0].int()).map(|key| Rc::make_mut(key).language = language);
    SUCCESS
}

pub fn set_attr(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, (kind, handle)) = (&mut enter(), function.handle(args, 0));
    let key = mpi.attributes.key(kind, handle, args[1].int())?;
    delete(mpi, handle, key.number)?;
    let attribute = Attribute { key, width: width(function, args), value: Box::new(args[2]) };
    mpi.attributes.lists.entry(handle).or_default().push(attribute);
    SUCCESS
}

pub fn get_attr(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, (kind, handle), number, wanted) =
        (&mut enter(), function.handle(args, 0), args[1].int(), width(function, args));
    let value = if (FIRST_KEY..FIRST_KEY + mpi.attributes.count).contains(&number) {
        mpi.attributes.key(kind, handle, number)?;
        mpi.attributes.find(handle, number).map(|attribute| as_seen(&attribute.value, attribute.width, wanted))
    } else {
        predefined(mpi, kind, handle, number)?.map(|(value, stored)| as_seen(value, stored, wanted))
    };
    match value {
        Some(value) if function.is_fortran && wanted == Width::Integer => args[2].write(value.int()),
        Some(value) => args[2].write(value),
        None => {}
    }
    args[3].write(i32::from(value.is_some()));
    SUCCESS
}

fn predefined(mpi: &mut Gate, kind: Kind, handle: Handle, number: i32) -> Result<Option<(&Word, Width)>, Fault> {
    // MPICH gives Fortran the even number after each of C's.
    let number =
        if dialect().is_open_mpi || number == dialect().invalid_keyval { number } else { number.wrapping_sub(1) | 1 };
    let get = match kind {
        Kind::Comm => mpi.real.Comm_get_attr,
        Kind::Win => mpi.real.Win_get_attr,
        _ => return Err(no_such_key()),
    };
    let (mut result, mut found) = (Word(0), 0);
    check(guest::call(get, &words![mpi.real(kind, handle), number, &mut result, &mut found]).int())?;
    // The guest's window may be one that only carries the accesses.
    let window = mpi.window(handle).map(|window| (window.own, window.flavor));
    let (value, width) = match window.zip(dialect().window_keyvals.iter().position(|known| *known == number)) {
        _ if found == 0 => return Ok(None),
        Some(((own, _), 0)) => (own.base, Width::Pointer),
        Some(((own, _), 1)) => (own.size.into(), Width::Address),
        Some(((own, _), 2)) => (own.unit.into(), Width::Integer),
        Some(((_, flavor), _)) => ((flavor as i32).into(), Width::Integer),
        None => (result.read::<i32>().into(), Width::Integer),
    };
    let place = mpi.attributes.predefined.entry((handle, number)).or_default();
    **place = value;
    Ok(Some((place, width)))
}

pub fn delete_attr(function: &'static Function, args: &Args) -> Outcome {
    let (mpi, (kind, handle)) = (&mut enter(), function.handle(args, 0));
    mpi.attributes.key(kind, handle, args[1].int())?;
    delete(mpi, handle, args[1].int())
}

/// The attribute stays if its callback fails.
fn delete(mpi: &mut Gate, handle: Handle, number: i32) -> Outcome {
    let Some(attribute) = mpi.attributes.find(handle, number) else { return SUCCESS };
    let (key, width, mut value) = (*attribute.key, attribute.width, *attribute.value);
    check(mpi.unlocked(|| match (key.language, as_seen(&value, width, Width::Pointer)) {
        _ if key.delete.is_null() => 0,
        (Language::C, seen) => key.delete.call(&words![handle, number, seen, key.extra]).int(),
        (Language::Proxied { delete, .. }, seen) => {
            delete.call(&words![key.delete, handle, number, width as i32, seen, key.extra]).int()
        }
        (Language::Fortran, _) => {
            let (mut owner, mut code) = (fortran::number(key.kind, handle), 0);
            key.delete.call(&words![&mut owner, &mut { number }, &mut value, &mut { key.extra }, &mut code]);
            code
        }
    }))?;
    _ = mpi.attributes.lists.get_mut(&handle).map(|list| list.retain(|attribute| attribute.key.number != number));
    SUCCESS
}

pub fn delete_all(mpi: &mut Gate, kind: Kind, handle: Handle) -> Outcome {
    if !matches!(kind, Kind::Comm | Kind::Type | Kind::Win) {
        return SUCCESS;
    }
    while let Some(number) = mpi.attributes.lists.get(&handle).and_then(|list| Some(list.last()?.key.number)) {
        delete(mpi, handle, number)?;
    }
    mpi.attributes.lists.remove(&handle);
    if handle.index().is_some() {
        mpi.attributes.predefined.retain(|(owner, _), _| *owner != handle);
    }
    SUCCESS
}

/// Gives a duplicate its attributes, and writes its handle at `result`; or the null handle, if a callback fails.
pub fn copy_all(mpi: &mut Gate, kind: Kind, old: Handle, new: Handle, result: Word) -> Outcome {
    let list = mpi.attributes.lists.get(&old).into_iter().flatten();
    let originals: Vec<_> = list.map(|attribute| (attribute.key.clone(), attribute.width, *attribute.value)).collect();
    for (shared, width, mut value) in originals {
        let (key, mut copy, mut keeps, mut code) = (*shared, Word(0), 0, 0);
        let seen = as_seen(&value, width, Width::Pointer);
        let width = mpi.unlocked(|| match key.language {
            _ if key.copy.is_null() => width,
            Language::C => {
                code = key.copy.call(&words![old, key.number, key.extra, seen, &mut copy, &mut keeps]).int();
                // What is passed on unchanged keeps its meaning.
                if copy == seen { (copy = value, width).1 } else { Width::Pointer }
            }
            Language::Proxied { copy: proxy, .. } => {
                code = proxy
                    .call(&words![key.copy, old, key.number, key.extra, width as i32, seen, &mut copy, &mut keeps])
                    .int();
                width
            }
            Language::Fortran => {
                let (mut owner, mut number, mut extra) = (fortran::number(kind, old), key.number, key.extra);
                key.copy.call(&words![
                    &mut owner,
                    &mut number,
                    &mut extra,
                    &mut value,
                    &mut copy,
                    &mut keeps,
                    &mut code
                ]);
                width
            }
        });
        if code != 0 {
            _ = delete_all(mpi, kind, new);
            mpi.attributes.lists.remove(&new);
            mpi.disown(new);
            dialect().write(kind, result, 0, dialect().null(kind));
            return Err(code.into());
        }
        if keeps != 0 {
            mpi.attributes.lists.entry(new).or_default().push(Attribute { key: shared, width, value: Box::new(copy) });
        }
    }
    dialect().write(kind, result, 0, new);
    SUCCESS
}
