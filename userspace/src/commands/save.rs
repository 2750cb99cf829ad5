//! `cgmeter save`: copies a period of the past into one file.

use std::ops::ControlFlow;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use cgmeter_model::Period;
use cgmeter_store::{Block, BlockEncoder, Continuity, FileWriter};
use log::info;

use super::StopSignals;
use super::past::{self, Past};
use crate::cli::ExtractArgs;
use crate::view::{continuity, figures};

/// How many intervals are written in one SQLite transaction, which spreads the cost of a commit.
const INTERVALS_PER_COMMIT: usize = 256;

/// The blocks that wait for a commit hold their workloads, so fewer wait if those take this much.
const MOST_WAITING_WORKLOAD_BYTES: usize = 32 << 20;

pub async fn save(args: &ExtractArgs) -> Result<ExitCode> {
    let past = Past::open(past::location(&args.source, "`save`")?).await?;
    let period = past.period(&args.period, args.duration)?;
    let output = &args.output;
    past.check_output(output)?;
    let cannot_write = || format!("cannot write to {}", output.display());
    ensure!(!output.exists() || output.is_file(), "{}: it is not a regular file", cannot_write());
    // An earlier file of that name stays until the new one is complete.
    let folder = std::path::absolute(output)?.with_file_name("");
    let partial = tempfile::NamedTempFile::new_in(folder).with_context(cannot_write)?;
    let mut signals = StopSignals::listen()?;
    let read = tokio::select! {
        read = copy(&past, period, partial.path()) => read?,
        _ = signals.next() => bail!("interrupted; nothing was saved"),
    };
    let bytes = partial.persist(output).with_context(cannot_write)?.metadata()?.len();
    past::warn_of_gaps(&read);
    past.warn_if_withheld();
    let period = continuity::when(&read);
    info!("saved {period} in {}, which takes {}", output.display(), figures::bytes(bytes));
    Ok(ExitCode::SUCCESS)
}

async fn copy(past: &Past, period: Period, path: &Path) -> Result<Continuity> {
    let mut file = FileWriter::open(path)?;
    let mut encoder = BlockEncoder::default();
    let mut blocks = Vec::<Block>::new();
    let mut append = |blocks: Vec<_>| file.append(&blocks).context("cannot write the file");
    let read = past.read_while(period, true, |interval| {
        blocks.push(encoder.encode(&interval));
        let workload_bytes: usize = blocks.iter().map(|block| block.workload_bytes).sum();
        if blocks.len() == INTERVALS_PER_COMMIT || workload_bytes > MOST_WAITING_WORKLOAD_BYTES {
            append(std::mem::take(&mut blocks))?;
        }
        Ok(ControlFlow::Continue(()))
    });
    let read = read.await?;
    append(blocks)?;
    Ok(read)
}
