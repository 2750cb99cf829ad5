//! Logs each warning once, and counts the steps that have failed.

use std::collections::HashSet;

use anyhow::Result;
use log::warn;

/// Errors can quote names, so there is no end to how many different ones there may be.
const MOST_WARNINGS: usize = 256;

#[derive(Default)]
pub struct ErrorLog {
    logged: HashSet<String>,
    failures: u64,
}

impl ErrorLog {
    pub fn warn_once(&mut self, message: &str) {
        if self.logged.len() < MOST_WARNINGS && self.logged.insert(message.to_owned()) {
            warn!("{message}");
        }
    }

    /// Counts and logs the failure of a step that will be tried again when it is next due.
    pub fn report(&mut self, err: &anyhow::Error) {
        self.failures += 1;
        self.warn_once(&format!("{err:#}; trying again"));
    }

    /// Returns the value of a step that succeeded, and [reports](Self::report) one that failed.
    pub fn check<T>(&mut self, result: Result<T>) -> Option<T> {
        result.inspect_err(|err| self.report(err)).ok()
    }

    pub fn failures(&self) -> u64 {
        self.failures
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn every_failure_is_counted_but_only_so_many_messages_are_kept() {
        let mut errors = ErrorLog::default();
        assert_eq!(errors.check(Ok(7)), Some(7));
        for number in 0..1000 {
            assert_eq!(errors.check::<()>(Err(anyhow!("failure {}", number / 2))), None);
        }
        assert_eq!((errors.failures(), errors.logged.len()), (1000, MOST_WARNINGS));
    }
}
