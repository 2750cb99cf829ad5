//! A progress bar on standard error, if that is a terminal.

use std::io::{self, IsTerminal, Write};

use crate::logging::{self, Stderr};

const WIDTH: usize = 30;

/// It is wiped when it is dropped.
pub struct ProgressBar {
    label: String,
    pub is_visible: bool,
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

    pub fn show(&mut self, done: u64, all: u64) {
        let filled = (cgmeter_model::rescale(done, WIDTH as u64, all) as usize).min(WIDTH);
        if self.is_visible && self.filled.replace(filled) != Some(filled) {
            // The work goes on without it.
            let _ = Stderr
                .write_all(format!("{} [{:WIDTH$}]\r", self.label, "#".repeat(filled)).as_bytes());
        }
    }
}

impl Drop for ProgressBar {
    fn drop(&mut self) {
        if self.filled.is_some() {
            let _ = Stderr.write_all(b"\x1b[K");
            logging::finish();
        }
    }
}
