//! A [`Store`] that yields the intervals of a collector in this process, as they are measured.

use anyhow::{Context, Result};
use async_trait::async_trait;
use cgmeter_collect::Running;
use cgmeter_diagnose::attribute;
use cgmeter_model::Interval;
use cgmeter_store::Store;

pub struct Live(pub Running);

#[async_trait(?Send)]
impl Store for Live {
    async fn next(&mut self) -> Option<Result<Interval>> {
        let mut interval = self.0.intervals.recv().await?;
        attribute(&mut interval);
        Some(Ok(interval))
    }

    fn stop(&mut self) {
        self.0.stop();
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.0.join().context("measuring")
    }
}
