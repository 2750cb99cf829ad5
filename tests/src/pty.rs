//! Runs a command on a pseudo-terminal of its own.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, ioctl_tiocsctty, setsid};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcgetpgrp, tcsetwinsize};

use crate::load::Process;
use crate::wait_for;

/// The terminal's own end, which a terminal emulator would hold.
pub struct Pty {
    master: File,
    /// What has been printed since the last text that was waited for.
    unread: Vec<u8>,
    pub process: Process,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Session {
    /// The command leads the terminal's session, as under `ssh -t` or `kubectl exec`.
    OfTheTerminal,
    /// The command has only the descriptors, so it gets no SIGHUP.
    Detached,
}

impl Pty {
    /// The terminal's size is 0 by 0 until [`Self::resize`].
    pub fn run(mut command: Command, session: Session) -> Result<Self> {
        let flags = libc::O_NOCTTY | libc::O_NONBLOCK;
        let master =
            File::options().read(true).write(true).custom_flags(flags).open("/dev/ptmx")?;
        // SAFETY: neither call takes a pointer.
        let peer = unsafe {
            libc::unlockpt(master.as_raw_fd());
            let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
            libc::ioctl(master.as_raw_fd(), libc::TIOCGPTPEER, flags)
        };
        ensure!(peer >= 0, io::Error::last_os_error());
        // SAFETY: the descriptor is new, so nothing else owns it.
        let peer = unsafe { File::from_raw_fd(peer) };
        command.stdin(peer.try_clone()?).stdout(peer.try_clone()?).stderr(peer);
        let start_session = move || {
            setsid()?;
            if session == Session::OfTheTerminal {
                ioctl_tiocsctty(rustix::stdio::stdin())?;
            }
            Ok(())
        };
        // SAFETY: the closure makes only system calls and does not allocate.
        unsafe { command.pre_exec(start_session) };
        Ok(Self { master, unread: Vec::new(), process: Process::spawn(&mut command)? })
    }

    pub fn resize(&self, columns: u16, rows: u16) -> Result<()> {
        let size = Winsize { ws_col: columns, ws_row: rows, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(tcsetwinsize(&self.master, size)?)
    }

    pub fn press(&mut self, keys: &str) -> Result<()> {
        Ok(self.master.write_all(keys.as_bytes())?)
    }

    /// Waits for `text`, and returns what was printed since the last call, up to its end.
    pub fn read_until(&mut self, text: &str) -> Result<String> {
        let end = wait_for(text, || {
            // The read ends with `WouldBlock`, or with EIO once the other end is closed.
            let ended = self.master.read_to_end(&mut self.unread);
            let start = self.unread.windows(text.len()).position(|bytes| bytes == text.as_bytes());
            let is_open = ended.is_err_and(|err| err.kind() == io::ErrorKind::WouldBlock);
            ensure!(start.is_some() || is_open, "it ended without {text:?}");
            Ok(start.map(|start| start + text.len()))
        });
        let end = end.with_context(|| self.unread.escape_ascii().to_string())?;
        Ok(String::from_utf8(self.unread.drain(..end).collect())?)
    }

    pub fn is_raw(&self) -> Result<bool> {
        Ok(!tcgetattr(&self.master)?.local_modes.contains(LocalModes::ICANON))
    }

    /// The process group that has the terminal.
    pub fn foreground(&self) -> Result<Pid> {
        Ok(tcgetpgrp(&self.master)?)
    }

    /// Closes the terminal, and waits for the command to end.
    pub fn hang_up(self) -> Result<ExitStatus> {
        let Self { master, mut process, .. } = self;
        drop(master);
        wait_for("it to end without its terminal", || Ok(process.0.try_wait()?))
    }
}
