//! From libvirt's running totals to each guest's usage. It does no I/O.

use std::collections::HashMap;

use cgmeter_model::Field::{self, *};
use cgmeter_model::Usage;

use super::wire::Domain;

const KIB: u64 = 1024;

/// Each is a statistic's name, its field, and how many of the field's units one of it is.
type Fields = [(&'static str, Field, u64)];

const BALLOON: &Fields = &[
    ("current", ActualBytes, KIB),
    ("available", AvailableBytes, KIB),
    ("unused", UnusedBytes, KIB),
    ("swap_in", SwapInBytes, KIB),
    ("swap_out", SwapOutBytes, KIB),
    ("major_fault", MajorFaults, 1),
    ("minor_fault", MinorFaults, 1),
];

const BLOCK: &Fields = &[
    ("rd.reqs", Reads, 1),
    ("rd.bytes", ReadBytes, 1),
    ("rd.times", ReadNs, 1),
    ("wr.reqs", Writes, 1),
    ("wr.bytes", WriteBytes, 1),
    ("wr.times", WriteNs, 1),
    ("fl.reqs", Flushes, 1),
    ("fl.times", FlushNs, 1),
];

/// libvirt has turned these to the guest's direction already.
const NET: &Fields = &[
    ("rx.bytes", RxBytes, 1),
    ("rx.pkts", RxPackets, 1),
    ("rx.errs", RxErrors, 1),
    ("rx.drop", RxDrops, 1),
    ("tx.bytes", TxBytes, 1),
    ("tx.pkts", TxPackets, 1),
    ("tx.errs", TxErrors, 1),
    ("tx.drop", TxDrops, 1),
];

/// The guests by their domains' ids, or `None` before the first answer.
#[derive(Default)]
pub struct Guests(Option<HashMap<u32, Guest>>);

#[derive(Default)]
pub struct Guest {
    pub name: String,
    /// Whether it started after our first answer, so that its devices count from zero.
    is_new: bool,
    last: HashMap<Device, Usage>,
    /// What has not been taken yet.
    deltas: HashMap<Device, Usage>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Device {
    Balloon,
    Disk(String),
    Interface(String),
}

impl Guests {
    pub fn update(&mut self, domains: Vec<Domain>) {
        let mut known = self.0.take();
        let is_new = known.is_some();
        let guests = self.0.insert(HashMap::new());
        for domain in domains {
            let old = known.as_mut().and_then(|known| known.remove(&domain.id));
            let old = old.filter(|guest| guest.name == domain.name);
            let mut guest = old.unwrap_or_else(|| Guest {
                name: domain.name.clone(),
                is_new,
                ..Guest::default()
            });
            guest.update(&domain);
            guests.insert(domain.id, guest);
        }
    }

    pub fn get_mut(&mut self, id: u32) -> Option<&mut Guest> {
        self.0.as_mut()?.get_mut(&id)
    }
}

impl Guest {
    /// The deltas since the last call. While answers are `fresh`, the gauges stay for the next.
    pub fn take(&mut self, fresh: bool) -> HashMap<Device, Usage> {
        let mut deltas = std::mem::take(&mut self.deltas);
        if let Some(balloon) = deltas.get_mut(&Device::Balloon) {
            if fresh {
                let gauges = balloon.iter().filter(|(field, _)| field.is_gauge());
                self.deltas.insert(Device::Balloon, gauges.collect());
            } else {
                for field in Field::BALLOON.iter() {
                    balloon.set(*field, None);
                }
            }
        }
        deltas
    }

    fn update(&mut self, domain: &Domain) {
        let names = |group| {
            let name =
                move |index| Some((index, domain.texts.get(&format!("{group}.{index}.name"))?));
            let count = domain.numbers.get(&format!("{group}.count")).copied().unwrap_or(0);
            (0..count.min(domain.numbers.len() as u64)).filter_map(name)
        };
        self.advance(domain, Device::Balloon, "balloon", BALLOON);
        for (index, name) in names("block") {
            self.advance(domain, Device::Disk(name.clone()), &format!("block.{index}"), BLOCK);
        }
        for (index, name) in names("net") {
            self.advance(domain, Device::Interface(name.clone()), &format!("net.{index}"), NET);
        }
    }

    fn advance(&mut self, domain: &Domain, device: Device, prefix: &str, fields: &Fields) {
        // A guest that has migrated here brings its own totals along.
        let origin = if self.is_new && device != Device::Balloon { Some(0) } else { None };
        let last = self.last.entry(device.clone()).or_default();
        let deltas = self.deltas.entry(device).or_default();
        for &(key, field, unit) in fields {
            let Some(total) = domain.numbers.get(&format!("{prefix}.{key}")) else { continue };
            let total = total.saturating_mul(unit);
            if field.is_gauge() {
                deltas.set(field, total);
            } else if let Some(before) = last.get(field).or(origin) {
                // A guest's totals begin again when it reboots.
                deltas.increase(field, total.checked_sub(before).unwrap_or(total));
            }
            last.set(field, total);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn domain(id: u32, reads: Option<u64>, faults: u64) -> Domain {
        let numbers =
            [("block.count", 1), ("balloon.minor_fault", faults), ("balloon.unused", faults)];
        let numbers = numbers.into_iter().chain(reads.map(|reads| ("block.0.rd.reqs", reads)));
        let numbers = numbers.map(|(key, number)| (key.to_owned(), number)).collect();
        Domain {
            id,
            name: "db".into(),
            numbers,
            texts: [("block.0.name".into(), "vda".into())].into(),
        }
    }

    /// The reads, faults and unused memory that a guest has to tell after these answers.
    fn check(guests: &mut Guests, answers: &[(u32, Option<u64>, u64)], expected: [Option<u64>; 3]) {
        for &(id, reads, faults) in answers {
            guests.update(vec![domain(id, reads, faults)]);
        }
        let (id, ..) = answers[0];
        let mut usage = Usage::default();
        for delta in guests.get_mut(id).unwrap().take(true).values() {
            usage.add(delta);
        }
        assert_eq!([Reads, MinorFaults, UnusedBytes].map(|field| usage.get(field)), expected);
    }

    #[test]
    fn gains_survive_busy_domains_reboots_and_restarts() {
        let guests = &mut Guests::default();
        check(guests, &[(1, Some(100), 50)], [None, None, Some(50 * KIB)]);
        check(guests, &[(1, None, 52), (1, Some(107), 53)], [Some(7), Some(3), Some(53 * KIB)]);
        check(guests, &[(1, Some(107), 4)], [Some(0), Some(4), Some(4 * KIB)]);
        check(guests, &[(2, Some(9), 900)], [Some(9), None, Some(900 * KIB)]);
    }
}
