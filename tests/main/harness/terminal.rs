//! A pseudo-terminal for a command to use.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::OFlag;
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};

use super::process::Capture;

/// A command that redirects its standard input from `path` gets this as its controlling terminal.
pub struct Terminal {
    pub path: String,
    keyboard: PtyMaster,
    screen: Capture,
    /// A terminal that nothing holds open hangs up.
    _held: File,
}

impl Terminal {
    pub fn new() -> Self {
        let keyboard = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
        grantpt(&keyboard).and_then(|()| unlockpt(&keyboard)).unwrap();
        let path = ptsname_r(&keyboard).unwrap();
        let _held = File::options().write(true).custom_flags(libc::O_NOCTTY).open(&path).unwrap();
        let screen = Capture::new(keyboard.as_fd().try_clone_to_owned().unwrap());
        let size = libc::winsize { ws_row: 24, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the request reads one `winsize`.
        assert_eq!(unsafe { libc::ioctl(keyboard.as_raw_fd(), libc::TIOCSWINSZ, &size) }, 0);
        Self { path, keyboard, screen, _held }
    }

    pub fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// All that has been shown so far.
    pub fn shown(&mut self) -> String {
        self.screen.text()
    }
}
