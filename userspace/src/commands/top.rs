//! `cgmeter top`: passes keys and intervals to the view, and the view to the screen.

use std::cell::RefCell;
use std::io::{self, IsTerminal};
use std::pin::Pin;
use std::process::ExitCode;
use std::rc::Rc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use cgmeter_collect::probe::{self, Suspended};
use cgmeter_collect::{Collector, Running, Schedule};
use cgmeter_store::{
    Archive, BlockEncoder, HISTORY_LENGTH, History, Location, Recording, RemoteAgent, Store,
};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::live::Live;
use super::screen::Screen;
use super::seek::FilteredArchive;
use super::stored_filter::StoredFilter;
use super::{BadSettings, StopSignals, past, seek, terminal};
use crate::cli::{TimeArg, TopArgs};
use crate::view::top::{App, Arrival};

/// How much history to start the sparklines with.
const BACKFILL: Duration = Duration::from_secs(120);

/// How many terminal events may wait to be handled, before the thread that reads them blocks.
const MAX_QUEUED_EVENTS: usize = 64;

/// A shell's `fg` sends no signal to a job that is running, so in the background we look this often.
const FOREGROUND_POLL: Duration = Duration::from_millis(200);

const CTRL_Z: KeyEvent = KeyEvent::new(KeyCode::Char('z'), KeyModifiers::CONTROL);

/// The source of new intervals, and of past ones.
struct Feed {
    store: Box<dyn Store>,
    /// The agent or the recording that is followed. It is `None` if this process measures.
    location: Option<Location>,
    /// The intervals that this process has measured.
    history: Rc<RefCell<History>>,
    block_encoder: BlockEncoder,
    /// It has no patterns if this process measures, since the collector then applies them.
    filter: Rc<RefCell<StoredFilter>>,
}

/// A search in progress for the interval that the user asked to go to.
type Seek = Pin<Box<dyn Future<Output = Result<Arrival>>>>;

pub async fn top(args: &TopArgs) -> Result<ExitCode> {
    if !io::stdout().is_terminal() {
        let advice =
            anyhow!("`top` needs a terminal; for a file or a pipe, use `stat --interval 2s`");
        return Err(BadSettings(advice).into());
    }
    // A warning about the zone must come while there is still a log.
    crate::view::times::local_zone();
    // A log line would tear the screen. The intervals carry what the warnings would say.
    log::set_max_level(log::LevelFilter::Off);
    let (backfill, start) = match (&args.at, &args.since) {
        (None, Some(TimeArg::Ago(since))) => (HISTORY_LENGTH.min(*since), None),
        (at, since) => (BACKFILL, at.as_ref().or(since.as_ref())),
    };
    let location = if args.at.is_some() {
        Some(past::location(&args.source.past, "--at")?)
    } else if args.since.is_some() {
        Some(past::location(&args.source.past, "--since")?)
    } else if let Some(from) = &args.source.past.from {
        Some(past::with_token(from, &args.source.past)?)
    } else {
        None
    };
    let mut feed = Feed::start(args, location, backfill).await?;
    let arrival = match start {
        Some(time) => Some(seek::to_time(&feed.archive().await?, time).await?),
        None => None,
    };
    let colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let mut app = App::new(feed.location.as_ref().map(Location::to_string), colour);
    if let Some(arrival) = arrival {
        app.start_at(arrival);
    }
    let shown = show(app, &mut feed).await;
    feed.store.finish()?;
    shown?;
    Ok(ExitCode::SUCCESS)
}

impl Feed {
    async fn start(args: &TopArgs, location: Option<Location>, backfill: Duration) -> Result<Self> {
        let store = match &location {
            Some(Location::Agent(url, credential)) => {
                RemoteAgent::new(url, credential)?.follow(backfill).await?
            }
            Some(location @ Location::Path(path)) => {
                let end_unix_ns = Archive::open(location).await?.extent.last.end_unix_ns;
                let start_unix_ns = end_unix_ns.saturating_sub(backfill.as_nanos() as u64 + 1);
                Recording::at(path).follow(start_unix_ns)?
            }
            None => {
                let schedule = Schedule { interval: Some(args.interval), duration: None };
                let mut settings =
                    args.source.measure.settings(&[], Duration::ZERO).map_err(BadSettings)?;
                settings.sources.interval = schedule.interval;
                Box::new(Live(Running::spawn(Collector::start(settings)?, schedule)?))
            }
        };
        let filter = Rc::<RefCell<StoredFilter>>::default();
        if location.is_some() {
            filter.replace(StoredFilter::of(&args.source.measure)?);
        }
        Ok(Self {
            store,
            location,
            history: Rc::default(),
            block_encoder: BlockEncoder::default(),
            filter,
        })
    }

    /// Opens the archive anew on each call, because it keeps growing.
    fn archive(&self) -> impl Future<Output = Result<FilteredArchive>> + use<> {
        let location = self.location.clone();
        let history = self.history.clone();
        let filter = self.filter.clone();
        async move {
            let whole = match location {
                Some(location) => Archive::open(&location).await,
                None => Archive::in_memory(history),
            }?;
            Ok(FilteredArchive { whole, filter })
        }
    }
}

async fn show(mut app: App, feed: &mut Feed) -> Result<()> {
    let mut signals = StopSignals::listen()?;
    signals.stop_with_the_terminal();
    let mut hangup = signal(SignalKind::hangup())?;
    let mut quit = signal(SignalKind::quit())?;
    let mut suspend = signal(SignalKind::from_raw(libc::SIGTSTP))?;
    let mut screen = Screen::new();
    let mut events = read_terminal_events();
    let mut seeking: Option<Seek> = None;
    while !app.has_quit() {
        if !app.is_travelling() {
            seeking = None;
        }
        if let Some((shown, to)) = app.depart() {
            let archive = feed.archive();
            seeking = Some(Box::pin(async move { seek::seek(&archive.await?, shown, to).await }));
        }
        // Keys that are held down must not queue up behind the drawing.
        if events.is_empty() {
            match screen.draw(&mut app) {
                Err(_) if terminal::has_hung_up() => break,
                drawn => drawn.context("cannot use the terminal")?,
            }
        }
        tokio::select! {
            _ = signals.next() => break,
            _ = hangup.recv() => break,
            _ = quit.recv() => break,
            _ = suspend.recv() => {
                screen.release();
                probe::suspend(Suspended::Process)?;
            }
            () = tokio::time::sleep(FOREGROUND_POLL), if !screen.is_taken_over() => {}
            event = events.recv() => match event {
                // A terminal in raw mode leaves it to us to send the signal.
                Some(Event::Key(key)) if key == CTRL_Z => {
                    screen.release();
                    probe::suspend(Suspended::ProcessGroup)?;
                }
                Some(Event::Key(key)) if key.is_press() => app.press(key),
                Some(_) => {}
                None => break,
            },
            Some(arrival) = async { Some(seeking.as_mut()?.await) } => app.arrive(arrival),
            interval = feed.store.next() => {
                let Some(interval) = interval else { break };
                if feed.location.is_none() && let Ok(interval) = &interval {
                    feed.history.borrow_mut().push(&feed.block_encoder.encode(interval));
                }
                app.receive(interval.map(|interval| feed.filter.borrow_mut().apply(interval)));
            }
        }
    }
    Ok(())
}

/// Reads the terminal on a thread of its own. The channel closes if the terminal cannot be read,
/// but not when it goes: crossterm then reads in an endless loop, which ends only with the process.
fn read_terminal_events() -> mpsc::Receiver<Event> {
    let (sender, events) = mpsc::channel(MAX_QUEUED_EVENTS);
    thread::spawn(move || {
        while let Ok(event) = event::read() {
            if sender.blocking_send(event).is_err() {
                break;
            }
        }
    });
    events
}
