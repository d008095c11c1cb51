//! `ckpt prolog` and `ckpt epilog`, which a scheduler runs as root.
//!
//! Anything on a disk may hang, and anything of a user's may be a trap. So each piece of work is a process of its own,
//! which has become that user before it looks, and is left behind when time is up.

use crate::arguments::{Epilog, Hook, Prolog};
use crate::job::{LOCAL_PATIENCE, entries, user_directory};
use crate::levels::leftovers::{self, Chores};
use crate::output::alert;
use anyhow::{Context, Result, bail, ensure};
use ckpt_core::types::BytePath;
use ckpt_storage::{Errand, Trust, private};
use minicbor::{Decode, Encode};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{Uid, User, geteuid};
use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

/// The role in which ckpt does a piece of work, which it reads from its standard input.
pub const ROLE: &std::ffi::CStr = c"ckpt-hook";
/// What the scheduler's commands need.
const VARIABLES: [&str; 5] = ["PATH", "SLURM_CONF", "SGE_ROOT", "SGE_CELL", "SGE_QMASTER_PORT"];
/// How much of what a piece of work says is shown.
const SAID_BYTES: u64 = 16 << 10;
const POLL: Duration = Duration::from_millis(5);

#[derive(Encode, Decode)]
enum Work {
    /// Checks the disk, and makes the user's directory where only root can.
    #[n(0)]
    Furnish,
    #[n(1)]
    MoveIn,
    #[n(2)]
    Tidy(#[n(0)] Chores),
    /// Prints the users who have directories.
    #[n(3)]
    List,
}

/// Gives what it has printed, if it has succeeded in time.
fn have_done(work: Work, local: &Path, user: Uid, until: Instant) -> Result<Option<String>> {
    let (new, mut command) =
        (|| memfd_create(ROLE, MFdFlags::MFD_CLOEXEC).map(File::from), Command::new("/proc/self/exe"));
    let (mut orders, mut printed, mut said) = (new()?, new()?, new()?);
    orders
        .write_all(&minicbor::to_vec((work, BytePath::from(local), user.as_raw()))?)
        .and_then(|()| orders.rewind())?;
    command.arg0(OsStr::from_bytes(ROLE.to_bytes())).current_dir("/").env_clear();
    command.envs(VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    let mut child =
        command.stdin(orders.try_clone()?).stdout(printed.try_clone()?).stderr(said.try_clone()?).spawn()?;
    let status = loop {
        match child.try_wait()? {
            None if Instant::now() < until => std::thread::sleep(POLL),
            status => break status,
        }
    };
    // One that hangs in the kernel cannot be waited for.
    _ = status.is_none().then(|| child.kill());
    let mut bytes = Vec::new();
    said.rewind().and_then(|()| said.take(SAID_BYTES).read_to_end(&mut bytes))?;
    String::from_utf8_lossy(&bytes)
        .lines()
        .for_each(|line| alert(format_args!("user {user}: {}", line.trim_start_matches("ckpt: "))));
    _ = status
        .is_none()
        .then(|| alert(format_args!("user {user}: time is up, and the work in {} is not done", local.display())));
    printed.rewind()?;
    Ok(status
        .is_some_and(|status| status.success())
        .then(|| std::io::read_to_string(printed.take(SAID_BYTES << 6)))
        .transpose()?)
}

impl Hook {
    fn local(&self) -> Result<std::path::PathBuf> {
        Ok(std::path::absolute(
            self.local_dir.as_ref().context("there is nothing to do, since CKPT_LOCAL_DIR is not set")?,
        )?)
    }

    /// Nothing if root has not been told whose job it is.
    fn owner(&self) -> Result<Option<Uid>> {
        let Some(name) =
            self.user.as_ref().filter(|_| geteuid().is_root()).map(|name| name.to_string_lossy().into_owned())
        else {
            return Ok(Some(geteuid()).filter(|own| !own.is_root()));
        };
        let by_name = move |_: &_| {
            name.parse()
                .map(Uid::from_raw)
                .or_else(|_| Ok(User::from_name(&name)?.with_context(|| format!("there is no user {name}"))?.uid))
        };
        Errand::default().run("the list of users".as_ref(), LOCAL_PATIENCE, by_name)?.map(Some)
    }
}

fn shrug<T: Default>(outcome: Result<T>) -> T {
    outcome.inspect_err(|error| alert(format_args!("{error:#}"))).unwrap_or_default()
}

/// Gives the exit status.
pub fn prolog(prolog: &Prolog) -> u8 {
    let until = Instant::now() + prolog.timeout;
    let is_broken = || {
        let (local, user) = (prolog.hook.local()?, prolog.hook.owner()?.unwrap_or(geteuid()));
        let is_sound = have_done(Work::Furnish, &local, user, until)?.is_some();
        is_sound.then(|| have_done(Work::MoveIn, &local, user, until)).transpose()?;
        Ok(!is_sound)
    };
    u8::from(shrug(is_broken()) && prolog.strict)
}

pub fn epilog(epilog: &Epilog) -> u8 {
    let until = Instant::now() + epilog.timeout;
    let tidy = || {
        let (local, owner) = (epilog.hook.local()?, epilog.hook.owner()?);
        let listed =
            have_done(Work::List, &local, geteuid(), until.min(Instant::now() + LOCAL_PATIENCE))?.unwrap_or_default();
        let mut users: Vec<Uid> = listed.lines().filter_map(|user| user.parse().ok().map(Uid::from_raw)).collect();
        users.retain(|user| geteuid().is_root() || *user == geteuid());
        // One whose directory hangs must not always keep the same others from their turn.
        users.sort_by_cached_key(|user| (Some(*user) != owner, rand::random::<u32>()));
        for user in users.into_iter().take_while(|_| Instant::now() < until) {
            let drains = owner.is_none_or(|owner| owner == user);
            let chores = Chores { drains, drain_rate: epilog.drain_rate.0, expiry: epilog.expire.0 };
            have_done(
                Work::Tidy(chores),
                &local,
                user,
                if drains { until } else { until.min(Instant::now() + LOCAL_PATIENCE) },
            )?;
        }
        Ok(0)
    };
    shrug(tidy())
}

/// Whose directory this is, by both its name and its owner.
fn user_of(entry: &Path) -> Option<Uid> {
    let user = Uid::from_raw(entry.symlink_metadata().ok().filter(|found| found.is_dir())?.uid());
    entry.ends_with(user_directory(user)).then_some(user)
}

fn become_user(user: Uid) -> Result<()> {
    if user != geteuid() {
        // One that has been removed from the list may still have files to expire.
        let entry = User::from_uid(user)?;
        let group = entry.as_ref().map_or(nix::unistd::Gid::from_raw(65534), |entry| entry.gid);
        match entry {
            Some(entry) => nix::unistd::initgroups(&CString::new(entry.name)?, group)?,
            None => nix::unistd::setgroups(&[])?,
        }
        nix::unistd::setgid(group).and_then(|()| nix::unistd::setuid(user))?;
    }
    Ok(())
}

/// Whether nobody but root decides where this path leads.
fn is_roots(path: &Path) -> bool {
    let is_safe = |step: &Path| match step.symlink_metadata() {
        Ok(found) if found.is_symlink() => {
            found.uid() == 0
                && fs::read_link(step).is_ok_and(|target| {
                    step.parent().is_some_and(|parent| step.exists() && is_roots(&parent.join(target)))
                })
        }
        Ok(found) => found.uid() == 0 && (found.mode() & 0o022 == 0 || found.mode() & libc::S_ISVTX != 0),
        Err(error) => error.kind() == ErrorKind::NotFound && step == path,
    };
    path.ancestors().collect::<Vec<_>>().into_iter().rev().all(is_safe)
}

/// A full disk may be the users' doing.
fn probe(dir: &Path) -> Result<()> {
    let written =
        tempfile::tempfile_in(dir).and_then(|mut file| file.write_all(&[1; 4096]).and_then(|()| file.sync_all()));
    match written {
        Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
            alert(format_args!("{} is full", dir.display()))
        }
        written => written.with_context(|| format!("cannot write in {}", dir.display()))?,
    }
    Ok(())
}

fn furnish(local: &Path, user: Uid) -> Result<()> {
    let is_missing = |step: &Path| is_roots(step) && !step.exists();
    ensure!(!local.ancestors().skip(1).any(is_missing), "{} is missing", local.parent().unwrap_or(local).display());
    if !geteuid().is_root() || !is_roots(local) {
        return Ok(());
    }
    if fs::create_dir(local).is_ok() {
        fs::set_permissions(local, fs::Permissions::from_mode(0o1777))?;
    }
    // A user may have been quicker.
    if is_roots(local) {
        probe(local)?;
        let own = local.join(user_directory(user));
        if own.symlink_metadata().is_ok() && user_of(&own) != Some(user) {
            _ = fs::rename(&own, own.with_extension(format!("{:08x}.intruder", rand::random::<u32>())));
        }
        _ = fs::DirBuilder::new()
            .mode(0o700)
            .create(&own)
            .and_then(|()| std::os::unix::fs::lchown(&own, Some(user.as_raw()), None));
    }
    Ok(())
}

/// A piece of work.
pub fn as_user() -> Result<u8> {
    let mut orders = Vec::new();
    std::io::stdin().read_to_end(&mut orders)?;
    let (work, local, user): (Work, BytePath, u32) = minicbor::decode(&orders)?;
    let (user, own) = (Uid::from_raw(user), local.join(user_directory(Uid::from_raw(user))));
    // The scheduler may have left descriptors open that are not for users.
    ckpt_restart::close_all_but(&[0, 1, 2]);
    if matches!(work, Work::Furnish) {
        return furnish(&local, user).map(|()| 0);
    }
    become_user(user).context("cannot become that user")?;
    match work {
        Work::List => entries(&local).filter_map(|entry| user_of(&entry)).for_each(|user| println!("{user}")),
        Work::Tidy(chores) => leftovers::tidy(&own, &chores),
        _ if own.is_symlink() => bail!("{} is a symbolic link", own.display()),
        _ => {
            private::create_dir(&own).and_then(|()| private::check(&own, Trust::OwnerOnly))?;
            ensure!(user_of(&own) == Some(user), "{} is not the user's own directory", own.display());
            probe(&own)?
        }
    }
    Ok(0)
}
