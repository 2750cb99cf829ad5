//! The form in which the first release serves `/history`: a line of JSON for each interval, compressed
//! by itself. We write it for the clients of that release, and read it from its agents. It must not
//! change, and nothing else in cgmeter knows it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, Read};
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use cgmeter_model::{
    AttributeValue, Buckets, CacheLevel, Culprit, DerivedMetric, EventCount, EventInfo, Field,
    Health, HostTotals, Interval, Key, Row, Schema, Scope, Span, Usage, Workload,
};
use serde::{Deserialize, Serialize};

use super::format::{MOST_RECORD_BYTES, compress};

/// That release's clients refuse a longer answer.
const MOST_ANSWER_BYTES: usize = 16 << 20;

/// Each frame gets what it needs, up to this at least. An answer that would then be too long has
/// only the newest frames.
const LEAST_FRAME_BYTES: usize = 16 << 10;

#[derive(Serialize, Deserialize)]
struct Frame {
    number: u64,
    end_unix_ns: u64,
    interval_ns: u64,
    cpus: usize,
    steal_ns: Option<u64>,
    interrupt_ns: Option<u64>,
    /// What the positions of each record's `events`, `metrics` and `waits` mean.
    events: Vec<FrameEvent>,
    metrics: Vec<String>,
    wait_bounds_ns: Vec<u64>,
    cache_level: Option<CacheLevel>,
    notes: Vec<String>,
    /// The busiest first.
    records: Vec<FrameRecord>,
    /// How many workloads there was no room for.
    omitted: usize,
}

#[derive(Serialize, Deserialize)]
struct FrameEvent {
    name: String,
    scale: f64,
    unit: String,
}

#[derive(Serialize, Deserialize)]
struct FrameRecord {
    /// As [`Workload::id`] gives it.
    id: String,
    name: String,
    kind: String,
    attributes: BTreeMap<String, String>,
    cpu_ns: u64,
    wait_ns: u64,
    /// The buckets that are not empty, and their counts.
    waits: Vec<(u8, u64)>,
    events: Vec<Option<u64>>,
    metrics: Vec<Option<f32>>,
    /// In the order of [`Field::BLAME`].
    blame_ns: [u64; 4],
    /// Positions among the frame's records, and the wait behind each, longest first.
    culprits: Vec<(usize, u64)>,
    caused_ns: u64,
}

/// Keeps each frame of one answer within its share of the bytes.
pub struct FrameEncoder {
    frame_bytes: usize,
    /// How many records are likely to fit in that.
    most_records: usize,
}

impl FrameEncoder {
    /// How many of the `wanted` frames there is room for, if they are like `sample`, and their encoder.
    pub fn for_answer(wanted: usize, sample: impl FnOnce() -> Option<Interval>) -> (usize, Self) {
        let mut frame_bytes = MOST_ANSWER_BYTES / wanted.max(1);
        if frame_bytes < LEAST_FRAME_BYTES {
            let needed = sample().map_or(1, |it| 2 * Frame::of(&it, usize::MAX).encode().len());
            frame_bytes = frame_bytes.max(needed.min(LEAST_FRAME_BYTES));
        }
        let count = wanted.min(MOST_ANSWER_BYTES / frame_bytes);
        (count, Self { frame_bytes, most_records: usize::MAX })
    }

    /// A frame that outgrows its share keeps the busiest workloads.
    pub fn encode(&mut self, mut interval: Interval) -> Bytes {
        // This form has no spans, so late usage can only join the interval that it came with.
        let positions: HashMap<_, _> =
            interval.rows.iter().map(|row| row.workload.key.clone()).zip(0..).collect();
        for late in std::mem::take(&mut interval.late_rows) {
            match positions.get(&late.workload.key) {
                Some(&at) => interval.rows[at].add(&late),
                None => interval.rows.push(late),
            }
        }
        loop {
            let frame = Frame::of(&interval, self.most_records);
            let (gzip, records) = (frame.encode(), frame.records.len());
            let fits = gzip.len() <= self.frame_bytes || records == 0;
            // A small frame is mostly its heading, and says little of how many records would fit.
            let estimate = records.max(1) * self.frame_bytes * 19 / 20 / gzip.len();
            self.most_records = if fits && frame.omitted == 0 { usize::MAX } else { estimate };
            if fits {
                return gzip;
            }
        }
    }
}

pub fn decode_next(input: &mut impl BufRead) -> Result<Option<Interval>> {
    let mut line = Vec::new();
    if input.take(MOST_RECORD_BYTES).read_until(b'\n', &mut line)? == 0 {
        return Ok(None);
    }
    Ok(Some(serde_json::from_slice::<Frame>(&line)?.into_interval()))
}

impl Frame {
    /// Keeps the `most` workloads that ran, waited and delayed others most.
    fn of(interval: &Interval, most: usize) -> Self {
        let Interval { schema, health, .. } = interval;
        let mut rows: Vec<_> = interval.rows.iter().filter(|row| row.activity_ns() != 0).collect();
        rows.sort_by_key(|row| Reverse(row.activity_ns()));
        let omitted = rows.split_off(rows.len().min(most)).len();
        let positions: HashMap<_, _> = rows.iter().map(|row| &row.workload.key).zip(0..).collect();
        let event = |it: &EventInfo| FrameEvent {
            name: it.usual_name(),
            scale: it.scale,
            unit: it.unit.clone(),
        };
        Self {
            number: interval.number,
            end_unix_ns: interval.end_unix_ns(),
            interval_ns: interval.span.ns(),
            cpus: health.cpus,
            steal_ns: health.host.map(|host| host.steal_ns),
            interrupt_ns: health.host.map(|host| host.interrupt_ns),
            events: schema.events.iter().map(event).collect(),
            metrics: schema.metrics.iter().map(|metric| metric.name.clone()).collect(),
            wait_bounds_ns: schema.buckets.bounds_ns().to_vec(),
            cache_level: schema.cache_level(),
            notes: health.notes.clone(),
            records: rows.iter().map(|row| FrameRecord::of(row, schema, &positions)).collect(),
            omitted,
        }
    }

    fn encode(&self) -> Bytes {
        compress((serde_json::to_string(self).unwrap_or_default() + "\n").as_bytes())
    }

    /// A frame has only the wall clock, which then serves as the monotonic one too.
    fn into_interval(self) -> Interval {
        let end_mono_ns = self.end_unix_ns;
        let span =
            Span { start_mono_ns: end_mono_ns.saturating_sub(self.interval_ns), end_mono_ns };
        let event = |FrameEvent { name, scale, unit }| {
            let cache_level = self.cache_level.filter(|_| name == "cache-misses");
            EventInfo {
                usual: name.parse().ok(),
                name,
                scale,
                unit,
                scope: Scope::Cpu,
                cache_level,
            }
        };
        let schema = Arc::new(Schema {
            node_name: None,
            events: self.events.into_iter().map(event).collect(),
            metrics: self.metrics.into_iter().map(DerivedMetric::without_formula).collect(),
            buckets: Buckets::with_bounds(self.wait_bounds_ns),
        });
        let workloads: Vec<_> = self.records.iter().map(|it| Arc::new(it.workload())).collect();
        let records = self.records.into_iter().zip(&workloads);
        let rows = records.map(|(it, own)| it.into_row(own.clone(), span, &workloads)).collect();
        let host = |(steal_ns, interrupt_ns)| HostTotals { steal_ns, interrupt_ns, switches: None };
        let health = Health {
            cpus: self.cpus,
            host: self.steal_ns.zip(self.interrupt_ns).map(host),
            notes: self.notes,
            omitted_workloads: self.omitted,
            ..Health::default()
        };
        Interval { number: self.number, span, schema, rows, health, ..Interval::default() }
    }
}

impl FrameRecord {
    fn of(row: &Row, schema: &Schema, positions: &HashMap<&Key, usize>) -> Self {
        let (workload, mut usage, mut culprits) = (&row.workload, row.usage.clone(), Vec::new());
        for Culprit { workload, wait_ns } in &row.culprits {
            match positions.get(&workload.key) {
                Some(position) => culprits.push((*position, *wait_ns)),
                None => usage.increase(Field::BlameOthersNs, *wait_ns),
            }
        }
        let attributes = workload.attributes.iter();
        let metric = |index| row.metric(schema, index).map(|value| value as f32);
        Self {
            id: workload.id(),
            name: workload.name.clone(),
            kind: workload.kind.to_string(),
            attributes: attributes.map(|(key, it)| (key.to_string(), it.text().into())).collect(),
            cpu_ns: usage.cpu_ns(),
            wait_ns: usage.wait_ns(),
            waits: (0..).zip(usage.waits.iter().copied()).filter(|(_, n)| *n != 0).collect(),
            events: (0..schema.events.len()).map(|at| Some(usage.event(at)?.count)).collect(),
            metrics: (0..schema.metrics.len()).map(metric).collect(),
            blame_ns: Field::BLAME.map(|cause| usage.or_zero(cause)),
            culprits,
            caused_ns: usage.or_zero(Field::CausedNs),
        }
    }

    fn workload(&self) -> Workload {
        let key = match self.id.as_str() {
            "[idle]" => Key::Idle,
            "[overflow]" => Key::Overflow,
            "[unattributed]" => Key::Unattributed,
            path => Key::Cgroup(path.into()),
        };
        let attributes = self.attributes.clone().into_iter();
        let attributes = attributes.map(|(key, text)| (key.into(), AttributeValue::Text(text)));
        let (kind, name) = (self.kind.clone().into(), self.name.clone());
        Workload { key, kind, name, attributes: attributes.collect(), renames: 0 }
    }

    fn into_row(self, workload: Arc<Workload>, span: Span, all: &[Arc<Workload>]) -> Row {
        let times = [Field::CpuNs, Field::WaitNs, Field::CausedNs].into_iter().chain(Field::BLAME);
        let values = [self.cpu_ns, self.wait_ns, self.caused_ns].into_iter().chain(self.blame_ns);
        let mut usage: Usage = times.zip(values).collect();
        for (bucket, count) in self.waits {
            usage.waits.resize(usage.waits.len().max(usize::from(bucket) + 1), 0);
            usage.waits[usize::from(bucket)] = count;
        }
        // The coverage is not in a frame. Any counted time marks an event as present.
        let event = |count: Option<u64>| count.map(|it| EventCount::new(it, 1)).unwrap_or_default();
        usage.events = self.events.into_iter().map(event).collect();
        let culprit = |(at, wait_ns)| Some(Culprit { workload: Arc::clone(all.get(at)?), wait_ns });
        let culprits = self.culprits.into_iter().filter_map(culprit).collect();
        Row { culprits, precomputed_metrics: self.metrics, ..Row::new(workload, span, usage) }
    }
}
