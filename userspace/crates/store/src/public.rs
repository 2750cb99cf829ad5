//! The form of stored records that a reader without the token gets. It is made as they are served, so
//! it holds for whatever is on the disk, whichever release wrote it.

use std::io::{BufRead, BufWriter};

use anyhow::{Context, Result};
use bytes::Bytes;
use cgmeter_model::Interval;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_bytes::ByteBuf;

use crate::Extent;
use crate::format::{Record, decompress};
use crate::limits::Limits;
use crate::recording::{PackedInterval, Page};

/// This form is sent once and never stored, so the time to make it matters more than its size.
const COMPRESSION: Compression = Compression::new(2);

/// It stands for any reason why a recording cannot be read, since those name files.
const REASON_WITHHELD: &str = "the reason is given only to a reader with the agent's token";

/// How much of the history a reader gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// No processes, stacks or free text
    Public,
    Full,
}

/// The public form of gzipped records. Nothing is copied unread: what this release does not know is
/// left out, and damage is an error.
pub fn records(gzip: Bytes) -> Result<Bytes> {
    let mut input = decompress(gzip);
    let mut public = Vec::new();
    while !input.fill_buf()?.is_empty() {
        let mut record = Record::read(&mut input, Limits::DEFAULT)?;
        match &mut record {
            Record::Version(_) | Record::Schema(_) | Record::Workloads(_) => {}
            Record::Interval(interval) => {
                let Interval {
                    rows,
                    late_rows,
                    health,
                    number: _,
                    span: _,
                    clock: _,
                    schema: _,
                    resources: _,
                    is_attributed: _,
                } = &mut **interval;
                rows.make_public().and(late_rows.make_public()).context("a row is incomplete")?;
                health.make_public();
            }
        }
        // Each record is a gzip member of its own, as stored, so that a reader can unpack just that one.
        let mut member = BufWriter::new(GzEncoder::new(Vec::new(), COMPRESSION));
        ciborium::into_writer(&record, &mut member)?;
        public.append(&mut member.into_inner()?.finish()?);
    }
    Ok(public.into())
}

impl Page {
    /// A damaged record is sent empty, which a reader takes as damaged too.
    pub fn make_public(&mut self) {
        let Self { definitions, intervals, unreadable, file: _ } = self;
        let make_public = |gzip: &mut ByteBuf| {
            let public = records(std::mem::take(gzip).into_vec().into());
            *gzip = Vec::from(public.unwrap_or_default()).into();
        };
        definitions.iter_mut().for_each(make_public);
        // Without the first, which has the schema, the others cannot be used.
        if definitions.first().is_some_and(|first| first.is_empty()) {
            definitions.clear();
        }
        for PackedInterval { record, id: _, period: _ } in intervals {
            make_public(record);
        }
        unreadable.fill(REASON_WITHHELD.to_owned());
    }
}

impl Extent {
    pub fn make_public(&mut self) {
        let Self { unreadable, period: _, last: _, memory_start_unix_ns: _, hosts: _ } = self;
        if let Some(reason) = unreadable {
            REASON_WITHHELD.clone_into(reason);
        }
    }
}
