//! What is said of a workload that keeps callers waiting, or waits for replies.

use cgmeter_diagnose::thresholds::{COSTLY, FULL, LEAST_WAITING, MOST, SLOW_REPLY_NS};
use cgmeter_diagnose::{Cause, Diagnosis, Evidence, Slow, Slowness, Verdict, reply_ns};
use cgmeter_model::{Awaited, Field, ThreadTime, Waits};

use super::Report;
use super::evidence::Section;
use crate::view::figures::{count, duration, percent, plural};
use crate::view::replies::peer_name;

// These limits keep the text to about one screen.
const MOST_PEERS: usize = 4;
const MOST_THREAD_GROUPS: usize = 5;

/// Fewer than this many at a time would be shown as none.
const LEAST_SHOWN: f64 = 0.05;

/// From this many up, a fraction of one is of no interest.
const LEAST_WHOLE: f64 = 2.0;

impl Report<'_> {
    /// The words that follow the subject's name, if its callers wait for long.
    pub(super) fn symptom(&self) -> Option<String> {
        let Diagnosis { evidence, slowness, usual_owed, .. } = self.diagnosis;
        let callers = format!("keeps {} waiting", callers(evidence.callers()));
        let usual = usual_owed.waiting.filter(|_| *slowness == Slowness::Risen);
        let lengths_ns = reply_ns(&evidence.replies.owed).zip(usual_owed.reply_ns);
        Some(match (slowness, usual, lengths_ns) {
            (Slowness::NotSlow, ..) => return None,
            (Slowness::Usual, ..) => format!("{callers}, as it usually does"),
            (_, Some(..LEAST_WAITING), _) => format!("{callers}, where it usually keeps none"),
            // Callers that never pause are always waiting, however quick the replies.
            (_, Some(_), Some((now_ns, usual_ns))) => format!(
                "{callers}, for {} each where it usually takes {}",
                duration(now_ns),
                usual_length(usual_ns)
            ),
            (_, Some(usual), None) => {
                format!("{callers}, where it usually keeps {}", how_many(usual))
            }
            (_, None, _) => callers,
        })
    }

    pub(super) fn describe_slow(&self, slow: Slow, cause: &Cause) -> String {
        let evidence = &self.diagnosis.evidence;
        match slow {
            Slow::Peer => {
                format!("{}{}", self.describe_slow_briefly(slow, cause), why_the_peer(cause))
            }
            Slow::Saturated => {
                let mut words = format!("is saturated: {}", self.what_runs_flat_out());
                if let Some(culprit) = self.culprit_title(cause) {
                    words += &format!(", probably on the requests of {culprit}");
                }
                words
            }
            Slow::OwnLock => match longest(evidence, |threads| threads.is_for_another) {
                Some(threads) => format!(
                    "waits within itself, as for a lock or a pool: {} of its threads {}sleep {}",
                    how_many(evidence.total.share(threads.ns)),
                    named(threads),
                    doing(threads)
                ),
                None => self.describe_slow_briefly(slow, cause),
            },
            Slow::Backlog => {
                let queued = how_many(evidence.total.share(evidence.replies.unaccepted_ns));
                let mut words = format!(
                    "{}: {queued} are in its listen queue",
                    self.describe_slow_briefly(slow, cause)
                );
                if let Some(drops) = evidence.total.usage.get(Field::ListenDrops) {
                    words += &format!(", which dropped {} attempt{}", count(drops), plural(drops));
                }
                words
            }
            Slow::Network => {
                let awaited = cause.awaited.as_deref();
                let retransmits = awaited
                    .map_or(evidence.total.usage.or_zero(Field::Retransmits), |on| on.retransmits);
                let rtts = awaited.and_then(|on| on.rtt.get().zip(on.min_rtt.get()));
                let mut words = self.describe_slow_briefly(slow, cause);
                if let Some([rtt, least]) =
                    rtts.map(|(rtt_ns, least_ns)| [rtt_ns, least_ns].map(duration))
                {
                    words += &format!(": the round trip is {rtt}, and {least} at best");
                }
                if retransmits != 0 {
                    words +=
                        &format!(", with {} retransmit{}", count(retransmits), plural(retransmits));
                }
                words
            }
            Slow::Unexplained => self.describe_slow_briefly(slow, cause),
        }
    }

    /// It uses no evidence, so it suits another workload or time.
    pub(super) fn describe_slow_briefly(&self, slow: Slow, cause: &Cause) -> String {
        match slow {
            Slow::Peer => format!("waits for {}", self.peer_of(cause)),
            Slow::Saturated => match self.culprit_title(cause) {
                Some(culprit) => format!("is saturated, probably by {culprit}"),
                None => "is saturated".to_owned(),
            },
            Slow::OwnLock => "waits within itself, as for a lock or a pool".to_owned(),
            Slow::Backlog => "does not accept connections as fast as they come".to_owned(),
            Slow::Network => {
                let filled =
                    self.culprit_title(cause).map(|by| format!(", which {by} probably fills"));
                format!(
                    "loses time on the network to {}{}",
                    self.peer_of(cause),
                    filled.unwrap_or_default()
                )
            }
            Slow::Unexplained => "is slow for no cause that was seen".to_owned(),
        }
    }

    pub(super) fn inspect_slow(&self, slow: Slow, cause: &Cause) -> String {
        let name = self.name();
        let processes = &self.diagnosis.evidence.total.details.processes;
        let pid = processes.first().and_then(|busiest| busiest.pid);
        let pid = pid.map_or("PID".to_owned(), |pid| pid.to_string());
        match slow {
            Slow::Peer if cause.peer().is_none() => format!(
                "see whom it waits for (`lsof -p {pid}`); those peers are too many to name, or \
                 --include or --exclude leaves them out"
            ),
            Slow::Peer => format!(
                "look at the server at {}; ask `cgmeter why` on its host",
                self.peer_of(cause)
            ),
            Slow::Saturated => match self.culprit_title(cause) {
                Some(culprit) => {
                    format!("see what {culprit} asks of {name}, in its log of slow requests")
                }
                None => format!(
                    "profile it to see what that time goes to (`perf record -g -p {pid}`), or spread its \
                     load over more instances"
                ),
            },
            Slow::OwnLock => format!(
                "find the lock or the pool that they wait for, and who holds it, in a dump of the threads of \
                 {name} or in its own view of locks (`jstack`, `pg_locks`)"
            ),
            Slow::Backlog => format!(
                "see what keeps the workers of {name} from accepting: they may all be busy, or hold \
                 connections that were never closed (`ss -tnp`)"
            ),
            Slow::Network => match self.culprit_title(cause) {
                Some(culprit) => format!(
                    "see whether what {culprit} sends can wait, or give each flow its share of the link \
                     (`tc -s qdisc`, fq_codel)"
                ),
                None => format!(
                    "look for drops and queues on the way to {} (`tc -s qdisc`, `ss -ti`, `mtr`)",
                    self.peer_of(cause)
                ),
            },
            Slow::Unexplained => format!(
                "see where the threads of {name} sleep, with an off-CPU profile or its own traces"
            ),
        }
    }

    pub(super) fn reply_sections(&self) -> [Section; 3] {
        [
            ("Callers", self.caller_lines()),
            ("Awaits", self.peer_lines()),
            ("Threads", self.thread_lines()),
        ]
    }

    /// What an all-clear must add, so that a workload which is all waits does not pass for an idle one.
    pub(super) fn unjudged_waits_notes(&self) -> Vec<String> {
        let Diagnosis { evidence, usual_owed, .. } = self.diagnosis;
        let is_notable = |ns| evidence.total.share(ns) >= LEAST_WAITING;
        let owed = &evidence.replies.owed;
        let mut notes = Vec::new();
        if let Some(symptom) = self.symptom() {
            let each =
                reply_ns(owed).map(|ns| format!(" Each reply takes about {}.", duration(ns)));
            let doubt = match self.diagnosis.slowness {
                Slowness::Risen if owed.idle_ns as f64 >= MOST * owed.ns as f64 => {
                    " It is idle meanwhile, as it would be for long polls, so whether that is harm is not known."
                }
                _ if usual_owed.reply_ns.is_none() => " Whether that is usual is not known.",
                _ => "",
            };
            notes.push(format!("It {symptom}.{}{doubt}", each.unwrap_or_default()));
        }
        let is_slow = |waits: &Waits| {
            is_notable(waits.ns) && reply_ns(waits).is_none_or(|ns| ns >= SLOW_REPLY_NS)
        };
        if let Some(awaited) =
            evidence.replies.awaited.iter().find(|awaited| is_slow(&awaited.waits))
        {
            notes.push(format!("It waits for {}.", self.peer_line(awaited)));
        }
        let of_peers = evidence.replies.awaited.iter().map(|awaited| awaited.waits.held_ns);
        let held_ns = of_peers.fold(owed.held_ns, u64::saturating_add);
        if is_notable(held_ns) {
            notes.push(format!(
                "On {} of its connections the last message has long had no answer. They may be idle, long \
                 polls or multiplexed, so whether anybody waits there is not known.",
                how_many(evidence.total.share(held_ns))
            ));
        }
        notes
    }

    /// The line for a callee that was looked at, and does not account for the replies.
    pub(super) fn ruled_out_peers(&self) -> Option<String> {
        let evidence = &self.diagnosis.evidence;
        let waited_ns = evidence.total.usage.or_zero(Field::ReplyWaitNs);
        (evidence.total.share(waited_ns) < COSTLY)
            .then(|| format!("waiting for peers: {}", duration(waited_ns)))
    }

    fn peer_of(&self, cause: &Cause) -> String {
        let name = |awaited: &Awaited| peer_name(&awaited.peer, |peer| self.title(peer));
        cause.awaited.as_deref().map_or("its callers".to_owned(), name)
    }

    fn what_runs_flat_out(&self) -> String {
        let Diagnosis { evidence, usual_cpus, .. } = self.diagnosis;
        let running = longest(evidence, |threads| threads.call.is_none());
        let name = running.map(named).unwrap_or_default();
        let busiest = evidence.total.share(evidence.tasks.busiest_thread_ns);
        // The threads that were sampled are those that owe the replies, and the busy one may be another.
        let is_among_them =
            evidence.total.share(evidence.total.usage.or_zero(Field::BlameSelfNs)) < MOST;
        let mut words = match evidence.total.details.processes.first() {
            _ if is_among_them && busiest >= MOST * evidence.cpus() => {
                let how_much = if busiest >= FULL {
                    "flat out".to_owned()
                } else {
                    format!("{} of the time", percent(busiest))
                };
                format!("its thread {name}runs {how_much}")
            }
            Some(process) => {
                format!("it uses {:.1} CPUs, most of all in {}", evidence.cpus(), process.comm)
            }
            None => format!("it uses {:.1} CPUs", evidence.cpus()),
        };
        if let Some(usual) = usual_cpus.filter(|usual| *usual < FULL * evidence.cpus()) {
            words += &format!(" (it usually uses {usual:.2} CPUs)");
        }
        words
    }

    fn caller_lines(&self) -> Vec<String> {
        let Diagnosis { evidence, usual_owed, .. } = self.diagnosis;
        let owed = &evidence.replies.owed;
        if evidence.callers() < LEAST_SHOWN {
            return Vec::new();
        }
        let mut line = format!("{} waiting at a time", how_many(evidence.callers()));
        if let Some(ns) = reply_ns(owed) {
            line += &format!(", about {} for each reply", duration(ns));
            line.extend(usual_owed.reply_ns.map(|ns| format!(" (usually {})", usual_length(ns))));
        }
        let unaccepted_ns = evidence.replies.unaccepted_ns;
        let parts = [
            (unaccepted_ns, "not yet accepted"),
            (owed.unread_ns.saturating_sub(unaccepted_ns), "not yet read"),
            (owed.at_work_ns(), "being worked on"),
            (owed.idle_ns, "read, while it sleeps until the next event"),
            (owed.network_ns, "answered, but held up in the network"),
        ];
        let shown = parts.into_iter().map(|(ns, words)| (evidence.total.share(ns), words));
        let shown =
            shown.filter(|(waiting, _)| *waiting >= LEAST_SHOWN * evidence.callers().max(1.0));
        let parts =
            Vec::from_iter(shown.map(|(waiting, words)| format!("{} {words}", how_many(waiting))));
        [line].into_iter().chain((!parts.is_empty()).then(|| parts.join("; "))).collect()
    }

    fn peer_lines(&self) -> Vec<String> {
        let evidence = &self.diagnosis.evidence;
        let is_shown = |awaited: &&Awaited| evidence.total.share(awaited.waits.ns) >= LEAST_SHOWN;
        let shown = evidence.replies.awaited.iter().filter(is_shown).take(MOST_PEERS);
        shown.map(|awaited| self.peer_line(awaited)).collect()
    }

    fn peer_line(&self, awaited: &Awaited) -> String {
        let Awaited { peer, waits, retransmits, .. } = awaited;
        let mut line = format!(
            "{}: {} at a time",
            peer_name(peer, |peer| self.title(peer)),
            how_many(self.diagnosis.evidence.total.share(waits.ns))
        );
        line.extend(reply_ns(waits).map(|ns| format!(", about {} each", duration(ns))));
        if awaited.full_ns as f64 >= MOST * waits.ns as f64 {
            line += ", to write to it";
        }
        line.extend(awaited.network_rtt_ns().map(|ns| format!(", round trip {}", duration(ns))));
        if *retransmits != 0 {
            line += &format!(", {} retransmit{}", count(*retransmits), plural(*retransmits));
        }
        line
    }

    /// They are sampled only while replies are slow, so they say something only if that was for long.
    fn thread_lines(&self) -> Vec<String> {
        let Diagnosis { evidence, slowness, .. } = self.diagnosis;
        let line = |threads: &ThreadTime| {
            let how_many = evidence.total.share(threads.ns);
            let is_shown = *slowness != Slowness::NotSlow && how_many >= LEAST_SHOWN;
            is_shown.then(|| format!("{how_many:>4.1} {}{}", named(threads), doing(threads)))
        };
        evidence.replies.threads.iter().filter_map(line).take(MOST_THREAD_GROUPS).collect()
    }
}

/// What the round trip says of a peer on another host.
fn why_the_peer(cause: &Cause) -> String {
    let Some(awaited @ Awaited { waits, .. }) = cause.awaited.as_deref() else {
        return String::new();
    };
    let is_most = |ns: u64| ns != 0 && ns as f64 >= MOST * waits.ns as f64;
    match awaited.network_rtt_ns().map(duration) {
        _ if is_most(awaited.full_ns) => ", which does not read as fast as it writes".to_owned(),
        _ if awaited.is_dns() => "; its DNS queries are answered late, or are lost".to_owned(),
        Some(rtt) if is_most(waits.unacknowledged_ns) => format!(
            "; the round trip is {rtt} with the server's own time in it, so which of them is slow is not known"
        ),
        Some(rtt) if cause.is_guess => {
            format!(
                "; the round trip is {rtt}, so that server is slow, unless these are long polls"
            )
        }
        Some(rtt) => format!("; the round trip is {rtt}, so that server is slow"),
        None => String::new(),
    }
}

fn longest(evidence: &Evidence, is_wanted: impl Fn(&ThreadTime) -> bool) -> Option<&ThreadTime> {
    evidence.replies.threads.iter().find(|threads| is_wanted(threads))
}

/// The threads' name in quotes and a space, or nothing if it was withheld.
fn named(threads: &ThreadTime) -> String {
    if threads.name.is_empty() { String::new() } else { format!("\"{}\" ", threads.name) }
}

fn doing(threads: &ThreadTime) -> String {
    match &threads.call {
        None => "running".to_owned(),
        Some(call) if threads.is_for_another => format!("in {call} with no timeout"),
        Some(call) => format!("in {call}"),
    }
}

/// Times are kept in jiffies, so a mean of quick replies is rough, and can be zero.
fn usual_length(ns: f64) -> String {
    if ns < 1e6 { "under 1ms".to_owned() } else { duration(ns as u64) }
}

/// Whether a callee in which nothing was found takes too little of what it is sent.
pub fn is_a_slow_reader(cause: &Cause, inner: &Cause) -> bool {
    let is_full = |awaited: &Awaited| awaited.full_ns as f64 >= MOST * awaited.waits.ns as f64;
    matches!(inner.verdict, Verdict::Slow(Slow::Unexplained))
        && cause.awaited.as_deref().is_some_and(is_full)
}

fn callers(waiting: f64) -> String {
    let number = how_many(waiting);
    format!("{number} caller{}", if number == "1" { "" } else { "s" })
}

fn how_many(mean: f64) -> String {
    let steps = if mean >= LEAST_WHOLE { 1.0 } else { 10.0 };
    ((steps * mean).round() / steps).to_string()
}
