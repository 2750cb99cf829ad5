//! The source `libvirt`: a VM's memory and disks as its guest sees them.
//!
//! A thread asks just before each reading is due, and a reading takes whatever has come. So a slow
//! or dead daemon delays nothing; its figures arrive in a later interval.

mod guests;
mod wire;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use cgmeter_model::{CgroupPath, Field};

use self::guests::{Device, Guests};
use self::wire::{Connection, Domain};
use super::SourceSettings;
use super::status::ReadOutcome;
use super::subtrees::Subtrees;

/// How often to poll when intervals have no regular length.
const USUAL_PERIOD: Duration = Duration::from_secs(1);

/// Each poll is a round of monitor commands to every guest, so they are no closer than this.
const SHORTEST_PERIOD: Duration = Duration::from_millis(200);

/// An answer that takes longer than this is reported as overdue.
const OVERDUE_AFTER: Duration = Duration::from_secs(2);

/// How long the last reading, which has no later one to fall back on, waits for an answer.
const LAST_WAIT: Duration = Duration::from_millis(500);

pub struct Libvirt {
    replies: Arc<Mutex<Replies>>,
    /// The thread, until the first reading starts it in step with the intervals.
    poller: Option<Poller>,
    /// Asks for an answer now. The thread drops what it is sent once it has one.
    hurry: mpsc::Sender<mpsc::Sender<()>>,
}

#[derive(Default)]
struct Replies {
    guests: Guests,
    /// How the last poll went.
    outcome: Option<Result<(), String>>,
    unanswered_since: Option<Instant>,
}

struct Poller {
    sockets: Vec<PathBuf>,
    period: Duration,
    connection: Option<Connection>,
    replies: Arc<Mutex<Replies>>,
    hurried: mpsc::Receiver<mpsc::Sender<()>>,
}

impl Libvirt {
    pub fn new(settings: &SourceSettings) -> Self {
        let replies = Arc::default();
        let (hurry, hurried) = mpsc::channel();
        let interval = settings.interval.unwrap_or(USUAL_PERIOD);
        let poller = Poller {
            sockets: settings.libvirt_sockets.clone(),
            period: interval * SHORTEST_PERIOD.div_duration_f64(interval).ceil() as u32,
            connection: None,
            replies: Arc::clone(&replies),
            hurried,
        };
        Self { replies, poller: Some(poller), hurry }
    }

    /// `is_counted` is true of the interfaces that the network source has in full.
    pub fn read(
        &mut self,
        subtrees: &mut Subtrees,
        last: bool,
        is_counted: impl Fn(&str) -> bool,
    ) -> ReadOutcome {
        if let Some(poller) = self.poller.take()
            && let Err(err) = thread::Builder::new().name("libvirt".into()).spawn(|| poller.run())
        {
            lock(&self.replies).outcome = Some(Err(format!("cannot start a thread: {err}")));
        }
        let is_late = last && !self.poll_now();
        let mut replies = lock(&self.replies);
        let is_overdue =
            replies.unanswered_since.is_some_and(|since| since.elapsed() > OVERDUE_AFTER);
        let outcome = match &replies.outcome {
            Some(Err(why)) => Err(why.clone()),
            _ if is_late || is_overdue => Err("the daemon is slow to answer".to_owned()),
            _ => Ok(None),
        };
        // With `--group-by cgroup` a VM is several subtrees, of which the top one comes first.
        let mut taken = HashSet::new();
        for subtree in subtrees.list.iter_mut().filter(|subtree| subtree.kind == "vm") {
            let Some((id, short_name)) = domain_of(&subtree.path) else { continue };
            // The host's view of these is another quantity, and must not fill a gap.
            for field in [Field::PAGING, Field::DISK].concat() {
                subtree.usage.set(field, None);
            }
            let is_top = !subtree.is_removed && taken.insert(id);
            if !is_top {
                continue;
            }
            let Some(guest) = replies.guests.get_mut(id) else { continue };
            if !letters(&guest.name).starts_with(&short_name) {
                continue;
            }
            for (device, deltas) in guest.take(outcome.is_ok()) {
                if !matches!(device, Device::Interface(name) if is_counted(&name)) {
                    subtree.usage.add(&deltas);
                    subtree.has_tasks = true;
                }
            }
        }
        outcome
    }

    /// Returns whether the answer came in time.
    fn poll_now(&self) -> bool {
        let (token, dropped) = mpsc::channel();
        self.hurry.send(token).is_ok()
            && dropped.recv_timeout(LAST_WAIT) != Err(RecvTimeoutError::Timeout)
    }
}

impl Poller {
    /// Ends once nobody wants the answers.
    fn run(mut self) {
        let mut snapshot_at = Instant::now();
        let mut token = None;
        loop {
            let asked_at = Instant::now();
            lock(&self.replies).unanswered_since = Some(asked_at);
            let answer = self.ask();
            let mut replies = lock(&self.replies);
            let outcome = answer.map(|domains| replies.guests.update(domains));
            replies.outcome = Some(outcome.map_err(|err| format!("{err:#}")));
            replies.unanswered_since = None;
            drop(replies);
            // This tells a reading that has asked for an answer that it has come.
            drop(token);

            // The next poll begins early enough for an answer that is a good deal slower than this one.
            let lead = (2 * asked_at.elapsed() + self.period / 10).min(self.period * 3 / 4);
            snapshot_at += self.period;
            while snapshot_at < Instant::now() + lead {
                snapshot_at += self.period;
            }
            let pause = snapshot_at.saturating_duration_since(Instant::now() + lead);
            token = match self.hurried.recv_timeout(pause) {
                Err(RecvTimeoutError::Disconnected) => return,
                hurried => hurried.ok(),
            };
        }
    }

    fn ask(&mut self) -> Result<Vec<Domain>> {
        let mut connection = self.connection.take().map_or_else(|| self.connect(), Ok)?;
        let domains = connection.domains().context("asking the daemon")?;
        self.connection = Some(connection);
        Ok(domains)
    }

    fn connect(&self) -> Result<Connection> {
        let open = |socket: &PathBuf| {
            Connection::open(socket).with_context(|| format!("cannot use {}", socket.display()))
        };
        // A daemon that has been replaced by the other kind can leave its socket behind.
        let mut failure = None;
        for socket in self.sockets.iter().filter(|socket| socket.exists()) {
            match open(socket) {
                Ok(connection) => return Ok(connection),
                Err(err) => failure = failure.or(Some(err)),
            }
        }
        let sockets: Vec<_> = self.sockets.iter().map(|path| path.display().to_string()).collect();
        match failure {
            Some(err) => Err(err),
            None => bail!(
                "there is no {}; if libvirt runs, pass --libvirt-socket",
                sockets.join(" or ")
            ),
        }
    }
}

fn lock(replies: &Mutex<Replies>) -> MutexGuard<'_, Replies> {
    replies.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The id of the domain that a cgroup belongs to, and the [`letters`] of its name, which
/// libvirt may have cut short.
pub fn domain_of(path: &CgroupPath) -> Option<(u32, String)> {
    path.to_string().split('/').find_map(|part| {
        let scope = || part.strip_prefix("machine-")?.strip_suffix(".scope");
        let machine = part.strip_suffix(".libvirt-qemu").or_else(scope)?.replace(r"\x2d", "-");
        let rest = machine.strip_prefix("qemu-")?;
        let (id, name) = rest.split_once('-').unwrap_or((rest, ""));
        Some((id.parse().ok()?, letters(name)))
    })
}

/// The part of a domain's name that is sure to remain when libvirt makes a host name of it.
fn letters(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).collect()
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixListener;

    use super::*;
    use crate::sources::subtrees::tree;

    #[test]
    fn a_domain_is_known_by_its_cgroups_name() {
        let check = |path: &str, expected: Option<(u32, &str)>| {
            assert_eq!(domain_of(&path.into()), expected.map(|(id, name)| (id, name.to_owned())));
        };
        check(r"/machine.slice/machine-qemu\x2d3\x2ddb\x2dprod.scope/libvirt", Some((3, "dbprod")));
        check("/machine/qemu-5-mail.libvirt-qemu", Some((5, "mail")));
        check(r"/machine.slice/machine-lxc\x2d4321\x2ddemo.scope", None);
        check("/qemu.slice/310.scope", None);
    }

    #[test]
    fn a_silent_daemon_holds_up_no_reading_and_a_strange_one_is_named() {
        let dir = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(dir.path().join("socket")).unwrap();
        let libvirt_sockets = vec![dir.path().join("absent"), dir.path().join("socket")];
        let mut libvirt =
            Libvirt::new(&SourceSettings { libvirt_sockets, ..SourceSettings::default() });
        let mut wait_for = |words: &str| {
            for _ in 0..6000 {
                let outcome = libvirt.read(&mut Subtrees::of(&tree(&[], None)), false, |_| false);
                if outcome.is_err_and(|why| why.contains(words)) {
                    return;
                }
                thread::sleep(Duration::from_millis(10));
            }
            panic!("no reading said `{words}`");
        };
        wait_for("slow to answer");
        listener.accept().unwrap().0.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
        wait_for("does not speak libvirt's protocol");
    }
}
