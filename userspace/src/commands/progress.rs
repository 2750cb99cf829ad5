//! A progress bar on standard error, if that is a terminal.

use std::io::{self, IsTerminal, Write};

use crate::logging::{self, Stderr};

/// The bar's width in characters, which leaves room for a label on an 80-column terminal.
const WIDTH: usize = 30;

/// The ANSI sequence that erases from the cursor to the end of the line.
const ERASE_LINE: &[u8] = b"\x1b[K";

/// A progress bar, which erases itself when it is dropped.
pub struct ProgressBar {
    label: String,
    pub is_visible: bool,
    /// How many characters were filled when the bar was last drawn, if it has been drawn.
    filled: Option<usize>,
}

impl ProgressBar {
    pub fn new(label: String) -> Self {
        Self {
            label,
            is_visible: io::stderr().is_terminal() && log::log_enabled!(log::Level::Info),
            filled: None,
        }
    }

    pub fn show(&mut self, done: u64, total: u64) {
        let filled = (cgmeter_model::rescale(done, WIDTH as u64, total) as usize).min(WIDTH);
        if !self.is_visible || self.filled == Some(filled) {
            return;
        }
        self.filled = Some(filled);
        let line = format!("{} [{:WIDTH$}]\r", self.label, "#".repeat(filled));
        // If the bar cannot be drawn, the work goes on without it.
        let _ = Stderr.write_all(line.as_bytes());
    }
}

impl Drop for ProgressBar {
    fn drop(&mut self) {
        if self.filled.is_some() {
            let _ = Stderr.write_all(ERASE_LINE);
            logging::finish();
        }
    }
}
