//! Starts MPI in a guest, and after a restart makes every object again.

use crate::dialect::{Dialect, Handle, Kind, Status, THREAD_MULTIPLE, dialect};
use crate::guest::Guest;
use crate::lifecycle::LEVEL;
use crate::objects::{BUILT_IN, Hints, Recipe, Team};
use crate::real::{Real, known, real};
use crate::requests::{Phase, Request, Tests, Work};
use crate::state::Mpi;
use ckpt_mpi_coord::library::Greeting;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

impl Mpi {
    /// Gives the thread level, the rank, the size, and the guest's handles for the built-in communicators.
    fn start_guest(&mut self, level: i32) -> Result<([i32; 3], [Handle; BUILT_IN]), String> {
        self.constants.bind(&self.guest);
        let ([mut provided, mut rank, mut size], [mut notices, mut delivery]) = ([0; 3], [Handle(0); 2]);
        // The helper calls it too, but as the same thread. A higher level would make Open MPI take locks.
        let code = real!(self, Init_thread, 0, 0, level, &mut provided);
        if code != 0 {
            return Err(format!("MPI_Init has failed with error {code}"));
        }
        let [world, own] = [dialect().world, dialect().own].map(|comm| self.constants.real(comm));
        real!(self, Comm_rank, world, &mut rank);
        real!(self, Comm_size, world, &mut size);
        for (original, copy) in [(world, &mut notices), (own, &mut delivery)] {
            self.return_errors(self.real.Comm_set_errhandler, original);
            self.must("MPI_Comm_dup", real!(self, Comm_dup, original, copy))?;
        }
        // MPICH 4.0 crashes in `MPI_Comm_create_group` on a communicator that has never been asked for its group.
        real!(self, Comm_group, notices, &mut self.everyone);
        self.is_concurrent = level == THREAD_MULTIPLE && provided == THREAD_MULTIPLE;
        Ok(([provided, rank, size], [world, own, notices, delivery]))
    }

    pub fn begin(&mut self, level: i32, greeting: &Greeting) -> Result<(), String> {
        let ([provided, rank, size], comms) = self.start_guest(level)?;
        (self.rank, self.size) = (rank, size);
        LEVEL.store(provided.min(level), Relaxed);
        for (id, real) in (0..).zip(comms) {
            let shape = Rc::new(self.examine(real));
            let (team, comm) = (Team::new(id, shape.local.len()), self.add(Kind::Comm, real, Recipe::Comm(shape)));
            _ = self.object(comm).map(|object| object.team = Some(team));
        }
        if size > 1 && [rank, size] != [greeting.rank, greeting.ranks].map(|number| number as i32) {
            self.refusal = Some(format!(
                "its {size} ranks were started by a launcher that ckpt does not know; put the launcher outside: LAUNCHER ckpt-run -- PROGRAM"
            ));
        }
        Ok(())
    }

    /// The earlier guest has gone, and every handle of it that is kept here means nothing.
    pub fn rebuild(&mut self, guest: Guest) -> Result<(), String> {
        let found = Dialect::recognise(|name| guest.symbol(name)).map(|found| found.name());
        if found != Some(dialect().name()) {
            let (wanted, found) = (dialect().name(), found.unwrap_or("another"));
            return Err(format!(
                "the job needs a library with the ABI of {wanted}, and the one here has that of {found}"
            ));
        }
        (self.real, self.guest, self.generation) = (Real::find(&guest), guest, self.generation + 1);
        self.bind_functions();
        let ([provided, rank, size], comms) = self.start_guest(LEVEL.load(Relaxed))?;
        if [rank, size] != [self.rank, self.size] {
            return Err(format!(
                "it was rank {} of {}, and {} now makes it rank {rank} of {size}; use that library's own launcher, or the right `srun --mpi`",
                self.rank,
                self.size,
                dialect().name()
            ));
        }
        if provided < LEVEL.load(Relaxed) {
            return Err("the library here supports threads less than the job has been promised".into());
        }
        comms.into_iter().enumerate().for_each(|(index, real)| self.objects[index].real = real);

        let mut codes = std::mem::take(&mut self.error_codes);
        codes.iter_mut().try_for_each(|call| self.replay(call).map(drop))?;
        self.error_codes = codes;
        // What a rank makes alone needs only what it made earlier. The rest needs every member, so all take one order.
        let mut order: Vec<_> = self
            .objects
            .iter()
            .map(|(index, object)| match &object.team {
                None => (0, object.serial, index),
                Some(team) => (if object.kind == Kind::Comm { 1 } else { 2 }, team.id, index),
            })
            .collect();
        order.sort_unstable();
        order.iter().try_for_each(|(.., index)| self.remake(*index))?;
        self.repost()
    }

    pub fn make_info(&self, pairs: &Hints) -> Handle {
        let mut info = Handle(0);
        real!(self, Info_create, &mut info);
        pairs.iter().for_each(|(key, value)| _ = real!(self, Info_set, info, key.as_c_str(), value.as_c_str()));
        info
    }

    fn remake(&mut self, index: usize) -> Result<(), String> {
        let object = &mut self.objects[index];
        let (kind, mut real, mut settings) = (object.kind, object.real, std::mem::take(&mut object.settings));
        let mut recipe = std::mem::replace(&mut object.recipe, Recipe::Nothing);
        let hints = std::mem::take(&mut object.hints);
        let mut info = if hints.is_empty() { self.real_null(Kind::Info) } else { self.make_info(&hints) };
        match &mut recipe {
            _ if index < BUILT_IN => {}
            Recipe::Nothing => {}
            Recipe::Call(call) => real = self.replay(call)?,
            Recipe::Members(members) => {
                _ = real!(self, Group_incl, self.everyone, members.len(), &members[..], &mut real)
            }
            Recipe::Info => real = self.make_info(&hints),
            Recipe::Comm(shape) => real = self.remake_comm(shape)?,
            Recipe::Op { slot, commutes } => real = self.make_op(*slot, *commutes).1,
            Recipe::Errhandler { .. } => real = self.real(Kind::Errhandler, dialect().returning),
            Recipe::Window(window) => real = self.remake_window(window, info)?,
            Recipe::File(file) => real = self.reopen_file(file, info)?,
        }
        // A collective call needs every member, and only some may have hints.
        if kind == Kind::Comm {
            let mut hints = self.make_info(&hints);
            _ = (real!(self, Comm_set_info, real, hints), real!(self, Info_free, &mut hints));
        }
        _ = (!hints.is_empty()).then(|| real!(self, Info_free, &mut info));
        (self.objects[index].real, self.objects[index].hints) = (real, hints);
        if kind == Kind::Type {
            known().insert(real, Handle::of(index));
        }
        settings.iter_mut().try_for_each(|call| self.replay(call).map(drop))?;
        if let Recipe::File(file) = &recipe {
            self.seek_file(file, real)?;
        }
        (self.objects[index].recipe, self.objects[index].settings) = (recipe, settings);
        Ok(())
    }

    /// Every send has arrived, and nothing else is under way but receives that no message has matched.
    fn repost(&mut self) -> Result<(), String> {
        let mut running = self.select(|request| request.phase == Phase::Running);
        running.sort_by_key(|index| self.requests[*index].serial);
        for index in running {
            if let Work::Receive(transfer) = self.requests[index].work {
                let mut again = Request::new(Work::Receive(transfer));
                self.must(
                    "MPI_Irecv",
                    self.post_real([self.real.Irecv, self.real.Irecv_c], &transfer, &mut again, Tests::None),
                )?;
                self.requests[index].real = again.real;
            } else {
                self.requests[index].status = Status::empty();
                self.completed(index, 0);
            }
        }
        Ok(())
    }
}
