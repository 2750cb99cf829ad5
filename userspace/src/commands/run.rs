//! `cgmeter run`: the agent.

use std::net::SocketAddr;
use std::pin::pin;
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use cgmeter_collect::{Collector, Running, Schedule};
use cgmeter_diagnose::attribute;
use cgmeter_export::{Encoder, Exposition, Pusher};
use cgmeter_model::Interval;
use cgmeter_store::{BlockEncoder, Recorder, Recording};
use globset::GlobSet;
use log::{info, warn};
use tokio::signal::unix::{SignalKind, signal};

use super::output::{Output, Unread};
use super::{BadSettings, StopSignals};
use crate::cli::{Exporter, RunArgs};
use crate::serve::{Gate, Server};
use crate::view::{Format, Printer};
use crate::{logging, token_file};

/// How many tables may wait for a reader who is behind. Any more are dropped.
const MAX_QUEUED_TABLES: u64 = 4;

/// The room that a ledger keeps beyond `--max-workloads`, for `idle`, `unattributed` and `overflow`.
const SPECIAL_WORKLOADS: usize = 3;

/// Prints each interval's table on standard output.
struct Console {
    printer: Printer,
    output: Output,
    dropped_tables: u64,
}

pub async fn run(args: &RunArgs) -> Result<ExitCode> {
    let mut signals = StopSignals::listen()?;
    // khugepaged would interrupt every CPU to collapse our heap into a huge page. A seccomp filter
    // may refuse this call, and the agent works all the same.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    let mut settings =
        args.measure.settings(&args.wait_buckets, args.min_lifetime).map_err(BadSettings)?;
    settings.sources.interval = Some(args.interval);
    settings.reports_cost = true;
    let node = args.otlp.node();
    Arc::make_mut(&mut settings.schema).node_name = Some(node.name.clone());
    let encoder = Arc::new(Encoder {
        schema: settings.schema.clone(),
        node,
        temporality: args.otlp.temporality(),
        exponential: args.otlp.exponential(),
        disabled: GlobSet::new(&args.disable_metric)?,
        culprits: args.measure.culprits.into(),
    });
    // A ledger has room for every live workload, and for as many that have ended and are not yet
    // sent.
    let ledger_capacity = 2 * settings.policy.max_workloads + SPECIAL_WORKLOADS;
    let pusher = make_pusher(args, &encoder, ledger_capacity).map_err(BadSettings)?.map(Rc::new);
    // With SIGXFSZ handled, a write past `ulimit -f` fails and does not end the agent.
    let _file_too_large = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
    let token = token_file::of_agent(args.token_file.as_deref()).map_err(BadSettings)?;
    let mut recorder = args.recording.settings().map(Recorder::start).transpose()?;
    let server = match args.address() {
        Some(address) => {
            let recording = args.recording.record.as_deref().map(Recording::at);
            let server = Server::new(
                Exposition::new(encoder, ledger_capacity),
                pusher.clone(),
                recording,
                Gate::new(token)?,
                args.interval,
            )?;
            Some(listen(address, server)?)
        }
        None => None,
    };
    let has_no_destination =
        args.otlp.exporter.is_empty() && pusher.is_none() && server.is_none() && recorder.is_none();
    let mut console = if has_no_destination || args.otlp.exporter.contains(&Exporter::Console) {
        Some(Console::start(Printer::new(Format::Table, args.measure.culprits.into()))?)
    } else {
        None
    };

    let schedule = Schedule { interval: Some(args.interval), duration: args.duration };
    let running = Running::spawn(Collector::start(settings)?, schedule)?;
    if has_no_destination {
        info!(
            "printing tables; to export, pass --otlp-endpoint http://HOST:4318 or --listen :9464"
        );
    }
    let mut block_encoder = (server.is_some() || recorder.is_some()).then(BlockEncoder::default);
    let export = |mut interval: Interval| {
        let dropped_tables = console.as_ref().map_or(0, |console| console.dropped_tables);
        let dropped = dropped_tables + logging::dropped_lines();
        interval.health.drops.insert("output_blocked".to_owned(), dropped);
        interval.health.recording = recorder.as_ref().map(Recorder::health);
        interval.health.refusals = server.as_deref().map(Server::refusals);
        // What is stored has only what was seen, so that its readers can judge it afresh.
        let block = block_encoder.as_mut().map(|block_encoder| block_encoder.encode(&interval));
        attribute(&mut interval);
        if let Some(block) = block {
            if let Some(server) = &server {
                server.absorb(&interval, &block);
            }
            if let Some(recorder) = &mut recorder {
                recorder.push(block);
            }
        }
        if let Some(pusher) = &pusher {
            pusher.absorb(&interval);
        }
        match &mut console {
            Some(console) => console.print(&interval),
            None => Ok(true),
        }
    };
    let exported = match &pusher {
        Some(pusher) => consume_and_push(running, &mut signals, export, pusher).await,
        None => consume(running, &mut signals, export).await,
    };
    if let Some(recorder) = recorder {
        recorder.finish();
    }
    if let Some(console) = console {
        match console.output.finish(&mut signals).await {
            Err(err) if err.is::<Unread>() => warn!("{err}"),
            printed => printed?,
        }
    }
    exported?;
    Ok(ExitCode::SUCCESS)
}

impl Console {
    fn start(printer: Printer) -> Result<Self> {
        Ok(Self { printer, output: Output::start(std::io::stdout())?, dropped_tables: 0 })
    }

    /// Returns whether anyone may still be reading.
    fn print(&mut self, interval: &Interval) -> Result<bool> {
        if self.output.backlog() < MAX_QUEUED_TABLES {
            return Ok(self.output.write(self.printer.render(interval)?));
        }
        if self.dropped_tables == 0 {
            warn!("standard output is not being read; dropping tables until it is");
        }
        self.dropped_tables += 1;
        Ok(self.output.is_open())
    }
}

/// Returns `None` if there is no OTLP destination.
fn make_pusher(
    args: &RunArgs,
    encoder: &Arc<Encoder>,
    ledger_capacity: usize,
) -> Result<Option<Pusher>> {
    let Some(destination) = args.otlp.destination()? else { return Ok(None) };
    let pusher = Pusher::new(destination, encoder.clone(), args.interval, ledger_capacity)
        .context("the OTLP certificates (--otlp-certificate, --otlp-client-key) are unusable")?;
    Ok(Some(pusher))
}

fn listen(address: SocketAddr, server: Server) -> Result<Rc<Server>> {
    let listener = crate::serve::bind(address)
        .with_context(|| format!("--listen: cannot listen on {address}"))?;
    info!("listening on http://{}", listener.local_addr()?);
    let server = Rc::new(server);
    tokio::task::spawn_local(server.clone().serve(listener));
    Ok(server)
}

/// Hands each interval to `take`, which returns whether it wants more.
async fn consume(
    mut running: Running,
    signals: &mut StopSignals,
    mut take: impl FnMut(Interval) -> Result<bool>,
) -> Result<()> {
    loop {
        tokio::select! {
            _ = signals.next() => running.stop(),
            interval = running.intervals.recv() => {
                let Some(interval) = interval else { break };
                let wants_more = take(interval)?;
                if !wants_more {
                    break;
                }
            }
        }
    }
    running.join()
}

/// Runs [`consume`] while `pusher` delivers, and then waits for the last figures to be delivered.
async fn consume_and_push(
    running: Running,
    signals: &mut StopSignals,
    take: impl FnMut(Interval) -> Result<bool>,
    pusher: &Pusher,
) -> Result<()> {
    let mut delivery = pin!(pusher.deliver());
    let collected = tokio::select! {
        collected = consume(running, signals, take) => collected,
        delivered = &mut delivery => return delivered,
    };
    // Even if collection failed, what it had found is worth sending.
    tokio::select! {
        delivered = tokio::time::timeout(pusher.close(), delivery) => {
            collected?;
            delivered.ok().context("the last figures could not be delivered in time")?
        }
        _ = signals.next() => bail!("interrupted before the last figures were delivered"),
    }
}
