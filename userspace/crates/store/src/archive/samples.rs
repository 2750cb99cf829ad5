//! Reads single intervals from all over an archive, at a cost that does not grow with its length.

use anyhow::Result;
use cgmeter_model::{Interval, Period};

use super::Archive;
use crate::PageQuery;
use crate::extent::may_be_same_host;
use crate::limits::Limits;
use crate::recording::Unpacked;

/// How many pages to try for one time, if they are damaged or of another host.
const MOST_TRIES: usize = 4;

impl Archive {
    /// Hands `take`, for each of the times, the first interval that ends after it. They come in the
    /// order of time, and each only once, even if it is the first for several times.
    ///
    /// They are of the host that recorded last. What cannot be read is passed over in silence.
    pub async fn first_intervals_after(
        &self,
        times_unix_ns: &[u64],
        mut take: impl FnMut(Interval),
    ) -> Result<()> {
        let mut times = times_unix_ns.to_vec();
        times.sort_unstable();
        let memory_start_unix_ns = self.extent.memory_start_unix_ns.unwrap_or(u64::MAX);
        let mut left = &times[..];
        // Each search starts where the last ended, so that no file is opened for nothing twice.
        let mut query = PageQuery { is_for_one: true, ..self.first_query(Period::ALL) };
        while let Some(&time) = left.first()
            && time < memory_start_unix_ns
        {
            // What is in memory is taken from there, as in a read of a period.
            query.period = Period::new(time, memory_start_unix_ns.min(Period::ALL.end_unix_ns));
            match self.first_recorded(&mut query).await? {
                Search::Found(interval) => {
                    left =
                        &left[left.partition_point(|time| *time < interval.end_unix_ns()).max(1)..];
                    take(*interval);
                }
                Search::GaveUp => left = &left[1..],
                Search::Ended => break,
            }
        }
        if left.is_empty() || self.extent.memory_start_unix_ns.is_none() {
            return Ok(());
        }
        for interval in self.memory_first_after(left).await? {
            let interval = interval?;
            let answered = left.partition_point(|time| *time < interval.end_unix_ns());
            if answered != 0 {
                left = &left[answered..];
                take(interval);
            }
        }
        Ok(())
    }

    /// Finds the first interval that `query` asks for, and moves the query past it.
    async fn first_recorded(&self, query: &mut PageQuery) -> Result<Search> {
        let host = self.extent.host_for(self.extent.last);
        for _ in 0..MOST_TRIES {
            let mut page = self.page(*query).await?;
            // An agent of version 1 sends a whole page.
            page.intervals.truncate(1);
            let Some(next) = page.next_query(*query) else { return Ok(Search::Ended) };
            *query = next;
            let mut found = None;
            page.unpack_on_this_thread(Limits::DEFAULT, |unpacked| {
                if let Unpacked::Interval(interval) = unpacked {
                    found = Some(interval);
                }
                Ok(())
            })?;
            let Some(interval) = found else { continue };
            if may_be_same_host(interval.schema.node_name.as_deref(), host) {
                return Ok(Search::Found(interval));
            }
            // Each part of a folder is of one host.
            if !self.is_saved_file() {
                query.after = i64::MAX;
            }
        }
        Ok(Search::GaveUp)
    }
}

enum Search {
    Found(Box<Interval>),
    /// None of the first few intervals is of use.
    GaveUp,
    /// The recording has no more.
    Ended,
}
