//! The intervals of a collector of our own, as it measures them.

use anyhow::{Context, Result};
use async_trait::async_trait;

use super::Store;
use crate::collect::Running;
use crate::model::Interval;

#[async_trait(?Send)]
impl Store for Running {
    async fn next(&mut self) -> Option<Result<Interval>> {
        self.intervals.recv().await.map(Ok)
    }

    fn stop(&mut self) {
        Self::stop(self);
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.join().context("measuring")
    }
}
