//! Reads what a BPF iterator prints.

use std::io::{ErrorKind, Read};

use anyhow::{Context, Result};
use bytemuck::Pod;

pub struct Records<R>(pub R);

impl<R: Read> Records<R> {
    /// The next records. There are fewer than `most` only if the iterator has ended.
    pub fn take<T: Pod>(&mut self, most: usize) -> Result<Vec<T>> {
        let mut output = self.0.by_ref().take(most.saturating_mul(size_of::<T>()) as u64);
        let mut bytes = Vec::new();
        while let Err(err) = output.read_to_end(&mut bytes) {
            // A read gives up after a million objects of which none was printed, and the next goes on.
            if err.kind() != ErrorKind::WouldBlock {
                return Err(err).context("iterating over tasks");
            }
        }
        Ok(bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect())
    }
}
