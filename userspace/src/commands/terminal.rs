//! What the kernel says of the terminal on standard output: its size, whose it is, and whether it
//! is still there.

use std::io::{self, IsTerminal};
use std::{env, future, thread};

use ratatui::layout::Size;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::stdio::stdout;
use rustix::termios::{tcgetpgrp, tcgetwinsize};
use tokio::sync::oneshot;

/// A serial line has no size, nor has a pseudo-terminal until its owner sets one.
const USUAL_SIZE: Size = Size::new(80, 24);

/// No display has more rows or columns, and each cell takes memory.
const LONGEST_SIDE: u16 = 2000;

/// A side that the kernel does not know comes from `COLUMNS` or `LINES`, or else is the usual one.
pub fn size() -> Size {
    let known =
        tcgetwinsize(stdout()).map_or(Size::ZERO, |size| Size::new(size.ws_col, size.ws_row));
    let side = |known: u16, variable: &str, usual: u16| {
        let given = env::var(variable).ok().and_then(|text| text.parse().ok()).unwrap_or(0);
        [known, given].into_iter().find(|side| *side != 0).unwrap_or(usual).min(LONGEST_SIDE)
    };
    Size::new(
        side(known.width, "COLUMNS", USUAL_SIZE.width),
        side(known.height, "LINES", USUAL_SIZE.height),
    )
}

/// Whether a shell has given the terminal to another job, or kept it for itself.
pub fn is_in_the_background() -> bool {
    tcgetpgrp(stdout()).is_ok_and(|owner| owner != rustix::process::getpgrp())
}

pub fn has_hung_up() -> bool {
    hangs_up_within(Some(&Timespec::default()))
}

/// Completes when the terminal goes, and never if standard output is no terminal. SIGHUP does not
/// tell: it reaches only the terminal's own session, and a shell need not pass it on.
pub async fn hangup() {
    if io::stdout().is_terminal() {
        let (sender, has_hung_up) = oneshot::channel();
        let watch = move || sender.send(hangs_up_within(None));
        let is_watched = thread::Builder::new().name("hangup".to_owned()).spawn(watch).is_ok();
        if is_watched && has_hung_up.await == Ok(true) {
            return;
        }
    }
    future::pending().await
}

fn hangs_up_within(limit: Option<&Timespec>) -> bool {
    // `poll` reports a hangup even if it is asked for nothing.
    let mut terminal = [PollFd::from_borrowed_fd(stdout(), PollFlags::empty())];
    retry_on_intr(|| poll(&mut terminal, limit)).is_ok_and(|ready| ready != 0)
}
