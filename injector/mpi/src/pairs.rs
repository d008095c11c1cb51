//! Open MPI accumulates `MPI_DOUBLE_INT` and the other pairs with padding wrongly, unless it has allocated the window's
//! memory or [carries](crate::shared_windows) the accesses.

use crate::dialect::{Handle, Kind, dialect};
use crate::errors::Fault;
use crate::objects::Recipe;
use crate::real::real;
use crate::state::Mpi;
use crate::table::{Function, Param};
use crate::words::{Args, Word};

impl Mpi {
    /// Changes the guest's arguments of a one-sided call to others that mean the same. Gives the types that are made.
    #[inline(always)]
    pub fn mend_pairs(&mut self, function: &Function, given: &Args, args: &mut Args) -> Result<Vec<Handle>, Fault> {
        let Some(pairs) = &dialect().pairs else { return Ok(Vec::new()) };
        let places =
            |wanted| function.by_value.iter().filter(move |(_, kind)| *kind == wanted).map(|(place, _)| *place);
        let types = || places(Kind::Type).map(|place| (place, Handle(given[place].0)));
        if let Some(op) = places(Kind::Op).next()
            && types().any(|(_, datatype)| self.element(datatype) == pairs.short)
        {
            // Its padding lies in the middle, which only a plain copy can take along.
            if pairs.copies.contains(&Handle(given[op].0)) && types().all(|(_, datatype)| datatype.index().is_none()) {
                let shorts = types().filter(|(_, datatype)| *datatype == pairs.short);
                shorts.for_each(|(place, _)| args[place] = self.real(Kind::Type, pairs.plain).into());
            } else if self.window(function.subject(given).1).is_some_and(|window| window.flavor.is_allocated()) {
                eprintln!("ckpt: Open MPI would give {} of MPI_SHORT_INT a wrong result; use MPI_2INT", function.name);
                return Err(dialect().errors.unsupported.into());
            }
            return Ok(Vec::new());
        }
        let mut made = Vec::new();
        for (place, element) in types() {
            if pairs.padded.contains(&element)
                && function.params[place - 1] == Param::Count
                && args[place - 1].int() > 1
            {
                // As one element of a derived type, an array comes out right.
                let mut array = Handle(0);
                real!(self, Type_create_hindexed, 1, &args[place - 1].int(), &0usize, args[place], &mut array);
                real!(self, Type_commit, &mut array);
                (args[place - 1], args[place]) = (Word(1), array.into());
                made.push(array);
            }
        }
        Ok(made)
    }

    /// The predefined type from which one for accumulating is made.
    fn element(&self, datatype: Handle) -> Handle {
        let part = |whole: &Handle| match &self.objects.get(whole.index()?)?.recipe {
            Recipe::Call(call) => call.held().next(),
            _ => None,
        };
        std::iter::successors(Some(datatype), part).last().unwrap_or(datatype)
    }
}
