//! `cgmeter run`: the agent.

use std::net::SocketAddr;
use std::pin::pin;
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use cgmeter_collect::{Collector, Running, Schedule};
use cgmeter_export::{Encoder, Exposition, Pusher};
use cgmeter_model::Interval;
use cgmeter_store::{BlockEncoder, Recorder, Recording};
use globset::GlobSet;
use log::{info, warn};
use tokio::signal::unix::{SignalKind, signal};

use super::output::{Output, Unread};
use super::{BadSettings, StopSignals};
use crate::cli::{Exporter, RunArgs};
use crate::logging;
use crate::serve::Server;
use crate::view::{Format, Printer};

/// How many tables may wait for a reader who is behind. Any more are dropped.
const BACKLOG: u64 = 4;

/// The table of each interval, on standard output.
struct Console {
    printer: Printer,
    output: Output,
    dropped: u64,
}

pub async fn run(args: &RunArgs) -> Result<ExitCode> {
    let mut signals = StopSignals::listen()?;
    // To make a huge page of our heap, khugepaged would interrupt every CPU. A seccomp filter may
    // refuse this, which does no other harm.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    let mut settings =
        args.measure.settings(&args.wait_buckets, args.min_lifetime).map_err(BadSettings)?;
    (settings.sources.interval, settings.reports_cost) = (Some(args.interval), true);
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
    // Room for every live workload, and as many that have ended and have yet to be sent.
    let backlog = 2 * settings.policy.max_workloads + 3;
    let pusher = pusher(args, &encoder, backlog).map_err(BadSettings)?.map(Rc::new);
    // Past `ulimit -f`, a write must fail and not end the agent.
    let _file_too_large = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
    let mut recorder = args.recording.settings().map(Recorder::start).transpose()?;
    let server = match args.address() {
        Some(address) => {
            let recording = args.recording.record.as_deref().map(Recording::at);
            let server = Server::new(
                Exposition::new(encoder, backlog),
                pusher.clone(),
                recording,
                args.interval,
            );
            Some(listen(address, server)?)
        }
        None => None,
    };
    let by_default =
        args.otlp.exporter.is_empty() && pusher.is_none() && server.is_none() && recorder.is_none();
    let prints = by_default || args.otlp.exporter.contains(&Exporter::Console);
    let printer = prints.then(|| Printer::new(Format::Table, args.measure.culprits.into()));
    let mut console = printer.map(Console::start).transpose()?;

    let schedule = Schedule { interval: Some(args.interval), duration: args.duration };
    let running = Running::spawn(Collector::start(settings)?, schedule)?;
    if by_default {
        info!(
            "printing tables; to export, pass --otlp-endpoint http://HOST:4318 or --listen :9464"
        );
    }
    let mut blocks = (server.is_some() || recorder.is_some()).then(BlockEncoder::default);
    let take = |mut interval: Interval| {
        let dropped_tables = console.as_ref().map_or(0, |console| console.dropped);
        let dropped = dropped_tables + logging::dropped_lines();
        interval.health.drops.insert("output_blocked".to_owned(), dropped);
        interval.health.recording = recorder.as_ref().map(Recorder::health);
        if let Some(block) = blocks.as_mut().map(|blocks| blocks.encode(&interval)) {
            server.iter().for_each(|server| server.absorb(&interval, &block));
            if let Some(recorder) = &mut recorder {
                recorder.push(block);
            }
        }
        pusher.iter().for_each(|pusher| pusher.absorb(&interval));
        console.as_mut().map_or(Ok(true), |console| console.print(&interval))
    };
    let exported = match &pusher {
        Some(pusher) => push(running, &mut signals, take, pusher).await,
        None => consume(running, &mut signals, take).await,
    };
    recorder.into_iter().for_each(Recorder::finish);
    if let Some(console) = console {
        match console.output.finish(&mut signals).await {
            Err(err) if err.is::<Unread>() => warn!("{err}"),
            printed => printed?,
        }
    }
    exported.map(|()| ExitCode::SUCCESS)
}

impl Console {
    fn start(printer: Printer) -> Result<Self> {
        Ok(Self { printer, output: Output::start(std::io::stdout())?, dropped: 0 })
    }

    /// Returns whether anyone may still be reading.
    fn print(&mut self, interval: &Interval) -> Result<bool> {
        if self.output.backlog() < BACKLOG {
            return Ok(self.output.write(self.printer.render(interval)?));
        }
        if self.dropped == 0 {
            warn!("standard output is not being read; dropping tables until it is");
        }
        self.dropped += 1;
        Ok(self.output.is_open())
    }
}

fn pusher(args: &RunArgs, encoder: &Arc<Encoder>, backlog: usize) -> Result<Option<Pusher>> {
    let Some(destination) = args.otlp.destination()? else { return Ok(None) };
    let pusher = Pusher::new(destination, encoder.clone(), args.interval, backlog);
    pusher
        .map(Some)
        .context("the OTLP certificates (--otlp-certificate, --otlp-client-key) are unusable")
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
                if !interval.map_or(Ok(false), &mut take)? {
                    return running.join();
                }
            }
        }
    }
}

async fn push(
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
