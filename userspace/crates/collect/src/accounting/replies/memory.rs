//! What earlier passes have shown of each socket.

use std::net::SocketAddr;

use cgmeter_abi::files::{InetEnd, OpenEnd};
use cgmeter_model::rescale;
use foldhash::HashMap;

use crate::accounting::connections::remote_address;

/// A socket that no pass has listed for this long is forgotten. Those that are idle are not listed.
const REMEMBERED_NS: u64 = 300_000_000_000;
/// Most sockets show nothing that is worth so long a memory.
const BRIEFLY_REMEMBERED_NS: u64 = 10_000_000_000;

/// They take about 13 MiB. A socket that finds no room is met anew in each pass.
const MOST_SOCKETS: usize = 100_000;
const MOST_TRANSLATIONS: usize = 10_000;

#[derive(Default)]
pub struct Memory {
    /// By [`OpenEnd::kind`] and [`OpenEnd::id`].
    sockets: HashMap<(u32, u64), Known>,
    /// For an address that is translated, as a caller's namespace has it, the end that last accepted a call
    /// to it, and when.
    translations: HashMap<(u64, SocketAddr), (InetEnd, u64)>,
    /// It stands in for a socket that has found no room.
    spare: Known,
    passes: u64,
    now_ns: u64,
    pruned_mono_ns: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Known {
    seen_mono_ns: u64,
    /// It is `None` for a socket that was there before the first pass.
    pub first_seen_mono_ns: Option<u64>,
    /// Whether it has been found held, and has not been answered promptly since.
    pub is_held: bool,
    /// The segments that it had sent and received when it was last found to owe a reply, or to have
    /// long waited for one.
    pub segments: Option<[u32; 2]>,
    /// The segments that it had sent when it was last found in a long call that was made for a request.
    pub sent_for_a_request: Option<u32>,
    /// What had been taken from it when it was last found full, and when that was.
    taken: Option<(u32, u64)>,
    /// Its retransmits, or a listener's drops.
    losses: Option<u32>,
}

impl Memory {
    pub fn begin_pass(&mut self, now_ns: u64) {
        self.passes += 1;
        self.now_ns = now_ns;
        if now_ns - self.pruned_mono_ns >= BRIEFLY_REMEMBERED_NS {
            let last_pruned_ns = std::mem::replace(&mut self.pruned_mono_ns, now_ns);
            self.sockets.retain(|_, known| {
                let is_notable = known.is_held || known.losses > Some(0);
                known.seen_mono_ns >= last_pruned_ns
                    || (is_notable && now_ns - known.seen_mono_ns < REMEMBERED_NS)
            });
            self.translations.retain(|_, (_, seen_ns)| now_ns - *seen_ns < REMEMBERED_NS);
            self.sockets.shrink_to(2 * self.sockets.len());
        }
    }

    pub fn of(&mut self, end: &OpenEnd) -> &mut Known {
        let key = (end.kind, end.id);
        let first_seen_mono_ns = (self.passes > 1).then_some(self.now_ns);
        let new = Known { first_seen_mono_ns, ..Known::default() };
        if self.sockets.len() >= MOST_SOCKETS && !self.sockets.contains_key(&key) {
            self.spare = new;
            return &mut self.spare;
        }
        let known = self.sockets.entry(key).or_insert(new);
        known.seen_mono_ns = self.now_ns;
        known
    }

    pub fn note_accepted(&mut self, opened: &InetEnd, accepted: &InetEnd) {
        let is_translated = (opened.remote_address, opened.remote_port)
            != (accepted.local_address, accepted.local_port);
        if is_translated && self.translations.len() < MOST_TRANSLATIONS {
            self.translations
                .insert((opened.namespace, remote_address(opened)), (*accepted, self.now_ns));
        }
    }

    pub fn last_accepted(&self, opened: &InetEnd) -> Option<&InetEnd> {
        self.translations
            .get(&(opened.namespace, remote_address(opened)))
            .map(|(accepted, _)| accepted)
    }

    /// Whether enough passes have been made to have found a loop asleep that often is.
    pub fn knows_idle_loops(&self) -> bool {
        self.passes > 8
    }

    /// How many bytes a second have been taken from a full end, if it was found full before.
    pub fn drain_rate(&mut self, end: &OpenEnd) -> Option<u64> {
        let now_ns = self.now_ns;
        let (before, then_ns) = self.of(end).taken.replace((end.taken_bytes, now_ns))?;
        Some(rescale(end.taken_bytes.wrapping_sub(before).into(), 1_000_000_000, now_ns - then_ns))
    }

    pub fn forget_holding(&mut self, end: &OpenEnd) {
        if let Some(known) = self.sockets.get_mut(&(end.kind, end.id)) {
            known.is_held = false;
            known.segments = None;
        }
    }

    /// How many of a listener's drops are new. Every pass lists a listener, so one that is not known
    /// had none before.
    pub fn new_drops(&mut self, listener: &OpenEnd) -> u64 {
        let is_first_pass = self.passes == 1;
        self.new_losses(
            listener,
            listener.listener.drops,
            |all| if is_first_pass { 0 } else { all },
        )
    }

    /// How many of a connection's retransmits are new. Those that it has when it is first met may be
    /// days old, so only one that is in progress counts then.
    pub fn new_retransmits(&mut self, end: &OpenEnd) -> u64 {
        let in_progress = u32::from(end.tcp.is_recovering != 0 || end.tcp.is_connecting != 0);
        self.new_losses(end, end.tcp.retransmits, |_| in_progress)
    }

    fn new_losses(&mut self, end: &OpenEnd, all: u32, at_first: impl Fn(u32) -> u32) -> u64 {
        // Sockets that have lost nothing must not crowd out the others.
        if all == 0 && self.sockets.len() >= MOST_SOCKETS / 2 {
            return 0;
        }
        match self.of(end).losses.replace(all) {
            Some(before) => all.saturating_sub(before).into(),
            None => at_first(all).min(all).into(),
        }
    }
}
