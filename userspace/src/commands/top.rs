//! `cgmeter top`: owns the terminal, and passes keys and intervals to the view.

use std::cell::RefCell;
use std::io::{self, IsTerminal};
use std::pin::Pin;
use std::process::ExitCode;
use std::rc::Rc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use cgmeter_collect::{Collector, Running, Schedule};
use cgmeter_store::{
    Archive, BlockEncoder, HISTORY_LENGTH, History, Location, Recording, RemoteAgent, Store,
};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::live::Live;
use super::{BadSettings, StopSignals, past, travel};
use crate::cli::{TimeArg, TopArgs};
use crate::view::top::{App, Arrival};

/// How much history to start the sparklines with.
const BACKFILL: Duration = Duration::from_secs(120);

/// Where the intervals come from, and where their past is.
struct Feed {
    store: Box<dyn Store>,
    location: Option<Location>,
    /// What we have measured ourselves.
    history: Rc<RefCell<History>>,
    blocks: BlockEncoder,
}

type Journey = Pin<Box<dyn Future<Output = Result<Arrival>>>>;

pub async fn top(args: &TopArgs) -> Result<ExitCode> {
    if !io::stdout().is_terminal() {
        let advice =
            anyhow!("`top` needs a terminal; for a file or a pipe, use `stat --interval 2s`");
        return Err(BadSettings(advice).into());
    }
    // A log line would tear the screen. The intervals carry what the warnings would say.
    log::set_max_level(log::LevelFilter::Off);
    let (backfill, start) = match (&args.at, &args.since) {
        (None, Some(TimeArg::Ago(since))) => (HISTORY_LENGTH.min(*since), None),
        (at, since) => (BACKFILL, at.as_ref().or(since.as_ref())),
    };
    let flag = args.at.as_ref().map(|_| "--at").or(args.since.as_ref().map(|_| "--since"));
    let location = flag.map(|flag| past::location(&args.source.past, flag)).transpose()?;
    let mut feed = Feed::start(args, location.or(args.source.past.from.clone()), backfill).await?;
    let arrival = match start {
        Some(time) => Some(travel::to_time(&feed.archive().await?, time).await?),
        None => None,
    };
    let colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let mut app = App::new(feed.location.as_ref().map(Location::to_string), colour);
    arrival.into_iter().for_each(|arrival| app.start_at(arrival));
    let signals = StopSignals::listen()?;
    // This also makes a panic restore the terminal.
    let shown = match ratatui::try_init() {
        Ok(mut terminal) => show(&mut terminal, app, &mut feed, signals).await,
        Err(err) => Err(err.into()),
    };
    // It fails only if the terminal is gone.
    let _ = ratatui::try_restore();
    feed.store.finish().and(shown).map(|()| ExitCode::SUCCESS)
}

impl Feed {
    async fn start(args: &TopArgs, location: Option<Location>, backfill: Duration) -> Result<Self> {
        let store = match &location {
            Some(Location::Agent(url)) => RemoteAgent::new(url)?.follow(backfill).await?,
            Some(location @ Location::Path(path)) => {
                let end_unix_ns = Archive::open(location).await?.extent.last.end_unix_ns;
                Recording::at(path)
                    .follow(end_unix_ns.saturating_sub(backfill.as_nanos() as u64 + 1))?
            }
            None => {
                let schedule = Schedule { interval: Some(args.interval), duration: None };
                let mut settings =
                    args.source.measure.settings(&[], Duration::ZERO).map_err(BadSettings)?;
                settings.sources.interval = schedule.interval;
                Box::new(Live(Running::spawn(Collector::start(settings)?, schedule)?))
            }
        };
        Ok(Self { store, location, history: Rc::default(), blocks: BlockEncoder::default() })
    }

    /// It is opened anew each time, as it grows.
    fn archive(&self) -> impl Future<Output = Result<Archive>> + use<> {
        let (location, history) = (self.location.clone(), self.history.clone());
        async move {
            match location {
                Some(location) => Archive::open(&location).await,
                None => Archive::in_memory(history),
            }
        }
    }
}

async fn show(
    terminal: &mut DefaultTerminal,
    mut app: App,
    feed: &mut Feed,
    mut signals: StopSignals,
) -> Result<()> {
    let (mut hangup, mut quit) = (signal(SignalKind::hangup())?, signal(SignalKind::quit())?);
    let (sender, mut events) = mpsc::channel(64);
    thread::spawn(
        move || while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {},
    );
    let mut journey = None::<Journey>;
    while !app.has_quit() {
        journey = journey.filter(|_| app.is_travelling());
        if let Some((shown, to)) = app.depart() {
            let archive = feed.archive();
            journey =
                Some(Box::pin(async move { travel::travel(&archive.await?, shown, to).await }));
        }
        // Keys that are held down must not queue up behind the drawing.
        if events.is_empty() {
            terminal.draw(|screen| app.draw(screen))?;
        }
        tokio::select! {
            _ = signals.next() => break,
            _ = hangup.recv() => break,
            _ = quit.recv() => break,
            event = events.recv() => match event {
                Some(Event::Key(key)) if key.is_press() => app.press(key),
                Some(_) => {}
                None => break,
            },
            Some(arrival) = async { Some(journey.as_mut()?.await) } => app.arrive(arrival),
            interval = feed.store.next() => {
                let Some(interval) = interval else { break };
                if let (Ok(interval), None) = (&interval, &feed.location) {
                    feed.history.borrow_mut().push(&feed.blocks.encode(interval));
                }
                app.receive(interval);
            }
        }
    }
    Ok(())
}
