//! Infos that the program has made before MPI started. They are the idle library's, and are copied when first used.

use crate::dialect::{Handle, Kind, dialect};
use crate::gate::enter;
use crate::objects::{Recipe, read_hints};
use crate::table::{Function, Param};
use crate::words::{Args, Word};
use crate::{adopt, real};

/// Calls the function that the program's own copy of the library had under this name.
fn call_idle(name: &str, args: &[Word]) {
    let Some((address, bytes)) =
        adopt::functions().find(|function| function.name == name).and_then(|function| function.replaced)
    else {
        return;
    };
    let jump: [u8; 10] = Word::from(address).read();
    _ = adopt::overwrite(address, &bytes)
        .map(|()| Word::from(address).call(args))
        .and_then(|_| adopt::overwrite(address, &jump));
}

/// The arguments, with the shim's handles for any such infos.
#[cold]
pub fn adopted(function: &Function, args: &Args) -> Args {
    let (mpi, mut args) = (&mut enter(), *args);
    for (place, param) in function
        .params
        .iter()
        .enumerate()
        .filter(|(_, param)| matches!(param, Param::In(Kind::Info) | Param::Ref(Kind::Info)))
    {
        let early = function.handle(&args, place).1;
        if early.index().is_some() || early == Handle(0) || real::known_as(mpi.constants.real(early)).is_some() {
            continue;
        }
        let info = mpi.early_infos.get(&early).copied().unwrap_or_else(|| {
            let hints = read_hints(early, |call, args| {
                call_idle(["MPI_Info_get_nkeys", "MPI_Info_get_nthkey", "MPI_Info_get"][call], args)
            });
            let real = mpi.make_info(&hints);
            let info = mpi.add(Kind::Info, real, Recipe::Info);
            (mpi.read_info(info), mpi.early_infos.insert(early, info), info).2
        });
        match param {
            Param::In(_) => args[place] = info.into(),
            _ => dialect().write(Kind::Info, args[place], 0, info),
        }
    }
    args
}
