//! The table of fields: every figure that a workload has, besides its events and its histogram.
//!
//! A figure is declared here once. Sums, `stat`'s JSON and CSV, OTLP, Prometheus, the stores and
//! `docs/metrics.md` all follow from this table. An entry reads:
//!
//! ```text
//! KIND "metric.name" "unit" ["attribute"] "Description":
//!     Field = "the attribute's value" json "name.in.json" csv "heading", ...;
//! ```
//!
//! - A `Sum` adds up over time and over cgroups. A `Gauge` adds up over the cgroups of
//!   one reading, and a later reading replaces it.
//! - A field whose unit is `s` holds nanoseconds, and `json` and `csv` show it in seconds.
//! - The attribute and its values are needed only if several fields share the metric.
//! - `by "cause"`, after the attribute's value, adds a second attribute: `cgmeter.blame.cause`.
//! - Without `json` or `csv`, that output leaves the field out. The fields of the opt-in sources
//!   need neither: JSON has them all under `resources`.

use strum::{EnumString, IntoStaticStr};

use self::Field::*;

/// Declares the enum of fields, and [`METRICS`].
macro_rules! fields {
    ($($origin:ident { $(
        $kind:ident $name:literal $unit:literal $([$attribute:literal])? $description:literal:
        $($field:ident $(= $label:literal)? $(by $cause:literal)? $(json $json:literal)? $(csv $csv:literal)?),+;
    )* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumString, IntoStaticStr)]
        #[strum(serialize_all = "snake_case")]
        pub enum Field { $($($($field,)+)*)* }

        pub static METRICS: &[FieldMetric] = &[$($(FieldMetric {
            instrument: instrument!($kind $name $unit $([$attribute])? $description),
            fields: &[$($field),+],
        },)*)*];

        impl Field {
            pub const ALL: &[Self] = &[$($($($field,)+)*)*];

            fn info(self) -> &'static FieldInfo {
                static INFO: [FieldInfo; Field::ALL.len()] = [$($($(FieldInfo {
                    origin: Origin::$origin,
                    kind: InstrumentKind::$kind,
                    unit: $unit,
                    label: optional!($($label)?),
                    cause: optional!($($cause)?),
                    json: optional!($($json)?),
                    csv: optional!($($csv)?),
                },)+)*)*];
                &INFO[self as usize]
            }
        }
    };
}

/// An [`Instrument`], from the part of a table's entry that comes before the colon.
#[macro_export]
macro_rules! instrument {
    ($kind:ident $name:literal $unit:literal $([$attribute:literal])? $description:literal) => {
        $crate::fields::Instrument {
            name: $name,
            kind: $crate::fields::InstrumentKind::$kind,
            unit: $unit,
            attribute: $crate::optional!($($attribute)?),
            description: $description,
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! optional {
    () => {
        None
    };
    ($value:literal) => {
        Some($value)
    };
}

fields! {
    Scheduler {
        Sum "cgmeter.cpu.time" "s" "Time on a CPU, as in `cpu.stat`": CpuNs json "cpu_s" csv "cpu_s";
        Histogram "cgmeter.sched.wait.duration" "s" "Finished waits for a CPU": FinishedWaitNs;
        Sum "cgmeter.sched.wait.time" "s" "Time spent waiting for a CPU, unfinished waits too":
            WaitNs json "wait_s" csv "wait_s";
        Sum "cgmeter.sched.switches" "{context_switch}" ["process.context_switch.type"]
            "Context switches":
            VoluntarySwitches = "voluntary" json "switches.voluntary" csv "voluntary_switches",
            InvoluntarySwitches = "involuntary" json "switches.involuntary" csv "involuntary_switches";
        Sum "cgmeter.sched.blame.time" "s" ["cgmeter.blame.cause"]
            "Time spent waiting for a CPU, by cause":
            BlameSelfNs = "self", BlameThrottledNs = "throttled",
            BlameOthersNs = "other_workloads", BlameUnknownNs = "unknown";
        Sum "cgmeter.sched.caused.time" "s" "Time that other workloads spent waiting behind this one":
            CausedNs json "caused_s";
    }
    Budget {
        Sum "cgmeter.sched.wait.skipped" "{wait}"
            "Waits under 1 ms whose buckets and blame are estimated from a sample, past the budget":
            SkippedWaits;
    }
    Stalls {
        Sum "cgmeter.stall.time" "s" ["cgmeter.stall.resource"]
            "Time that its threads lost to `disk`, `memory`, `interrupts`, `steal` or the `kernel`":
            DiskStallNs = "disk" csv "disk_stall_s", MemoryStallNs = "memory" csv "memory_stall_s",
            InterruptsStallNs = "interrupts" csv "interrupts_stall_s",
            StealStallNs = "steal" csv "steal_stall_s", KernelStallNs = "kernel" csv "kernel_stall_s";
        Sum "cgmeter.stall.blame.time" "s" ["cgmeter.stall.resource"]
            "The same time, also by `cgmeter.blame.cause`":
            DiskSelfNs = "disk" by "self", DiskLimitNs = "disk" by "limit",
            DiskOthersNs = "disk" by "other_workloads", DiskUnknownNs = "disk" by "unknown",
            MemorySelfNs = "memory" by "self", MemoryLimitNs = "memory" by "limit",
            MemoryOthersNs = "memory" by "other_workloads", MemoryUnknownNs = "memory" by "unknown",
            InterruptsSelfNs = "interrupts" by "self", InterruptsUnknownNs = "interrupts" by "unknown",
            StealUnknownNs = "steal" by "unknown",
            KernelOthersNs = "kernel" by "other_workloads", KernelUnknownNs = "kernel" by "unknown";
        Sum "cgmeter.stall.overlap.time" "s" ["cgmeter.stall.overlap"]
            "The part of the stalls that is also in its `cpu` time or its `wait`":
            StalledCpuNs = "cpu", StalledWaitNs = "wait";
        Sum "cgmeter.interference.time" "s"
            "Running time lost to a neighbour on its core or cache, by `cgmeter.blame.workload`":
            InterferenceOthersNs;
        Sum "cgmeter.lock.wait.time" "s"
            "Sleep on another workload's file lock that closer looks saw, by `cgmeter.blame.workload`":
            LockOthersNs;
        Sum "cgmeter.memory.oom.kills" "{kill}" "Processes that the OOM killer ended":
            OomKills json "oom_kills" csv "oom_kills";
    }
    States {
        Sum "cgmeter.task.paused.time" "s" "Time in which some of its threads were frozen or stopped":
            PausedNs json "paused_s";
        Sum "cgmeter.task.forks.refused" "{fork}" "New processes and threads that a `pids.max` refused":
            RefusedForks json "refused_forks";
        Sum "cgmeter.process.crashes" "{process}"
            "Processes ended by a signal that dumps core, such as `SIGSEGV` or `SIGABRT`":
            Crashes json "crashes";
    }
    CpuQuota {
        Sum "cgmeter.sched.throttled.time" "s"
            "Time throttled by its own CPU quota, as the kernel sums it":
            QuotaThrottledNs json "quota.throttled_s";
        Sum "cgmeter.sched.throttled.periods" "{period}" "Periods in which its own CPU quota ran out":
            QuotaThrottledPeriods json "quota.throttled_periods";
    }
    Replies {
        Sum "cgmeter.reply.owed.time" "s" "Time for which its callers waited for replies, summed over connections":
            ReplyOwedNs;
        Sum "cgmeter.reply.wait.time" "s" "Time for which it waited for replies, by `cgmeter.blame.workload` or `server.address` and `server.port`":
            ReplyWaitNs;
        Sum "cgmeter.listen.drops" "{packet}" "Attempts to connect that its TCP listeners dropped, as they do when their queue is full":
            ListenDrops;
        Sum "cgmeter.tcp.retransmits" "{segment}" "Segments sent again on the connections that were sampled":
            Retransmits;
    }
    OptInSource {
        Sum "cgmeter.task.runs" "{run}" "Times that a task got a CPU": Runs;
        Sum "cgmeter.task.run.time" "s" ["cgmeter.task.clock"]
            "Run time, `real` by the tick's accounting or `virtual` by the scheduler's":
            RealNs = "real", VirtualNs = "virtual";
        Sum "cgmeter.task.delays" "{delay}" ["cgmeter.delay.cause"]
            "Waits for `block_io`, `swap_in` or `reclaim`":
            IoDelays = "block_io", SwapDelays = "swap_in", ReclaimDelays = "reclaim";
        Sum "cgmeter.task.delay.time" "s" ["cgmeter.delay.cause"] "Time spent in those waits":
            IoDelayNs = "block_io", SwapDelayNs = "swap_in", ReclaimDelayNs = "reclaim";
        Gauge "cgmeter.memory.rss" "By" "Anonymous and mapped memory": RssBytes;
        Gauge "cgmeter.memory.actual" "By" "A VM's balloon size, or else the memory limit":
            ActualBytes;
        Gauge "cgmeter.memory.available" "By" "A guest's total memory, or else the memory limit":
            AvailableBytes;
        Gauge "cgmeter.memory.unused" "By"
            "A guest's free memory, or else what is left of the limit":
            UnusedBytes;
        Sum "cgmeter.memory.swap.io" "By" ["system.paging.direction"]
            "Memory swapped `in` or `out`":
            SwapInBytes = "in", SwapOutBytes = "out";
        Sum "cgmeter.memory.faults" "{fault}" ["system.paging.fault.type"]
            "Page faults, `major` or `minor`":
            MajorFaults = "major", MinorFaults = "minor";
        Sum "cgmeter.pressure.some.time" "s" ["cgmeter.pressure.resource"]
            "Time in which some task stalled on `cpu`, `memory` or `io`":
            CpuSomeNs = "cpu", MemorySomeNs = "memory", IoSomeNs = "io";
        Sum "cgmeter.pressure.full.time" "s" ["cgmeter.pressure.resource"]
            "Time in which all that were not idle did":
            CpuFullNs = "cpu", MemoryFullNs = "memory", IoFullNs = "io";
        Sum "cgmeter.network.io" "By" ["network.io.direction"] "Bytes, by `receive` or `transmit`":
            RxBytes = "receive", TxBytes = "transmit";
        Sum "cgmeter.network.packets" "{packet}" ["network.io.direction"] "Packets":
            RxPackets = "receive", TxPackets = "transmit";
        Sum "cgmeter.network.errors" "{error}" ["network.io.direction"] "Errors of any kind":
            RxErrors = "receive", TxErrors = "transmit";
        Sum "cgmeter.network.drops" "{packet}" ["network.io.direction"] "Dropped packets":
            RxDrops = "receive", TxDrops = "transmit";
        Sum "cgmeter.network.fifo.errors" "{error}" ["network.io.direction"] "FIFO errors":
            RxFifo = "receive", TxFifo = "transmit";
        Sum "cgmeter.network.compressed" "{packet}" ["network.io.direction"] "Compressed packets":
            RxCompressed = "receive", TxCompressed = "transmit";
        Sum "cgmeter.network.frame.errors" "{error}" "Malformed frames received": RxFrame;
        Sum "cgmeter.network.multicast" "{packet}" "Multicast packets received": RxMulticast;
        Sum "cgmeter.network.collisions" "{collision}" "Collisions in transmitting": TxCollisions;
        Sum "cgmeter.network.carrier.errors" "{error}" "Carrier errors in transmitting": TxCarrier;
        Sum "cgmeter.disk.io" "By" ["disk.io.direction"] "Bytes, by `read` or `write`":
            ReadBytes = "read", WriteBytes = "write";
        Sum "cgmeter.disk.operations" "{operation}" ["disk.io.direction"] "Block requests":
            Reads = "read", Writes = "write";
        Sum "cgmeter.disk.operation.time" "s" ["disk.io.direction"]
            "Time that those requests took, summed":
            ReadNs = "read", WriteNs = "write";
        Sum "cgmeter.disk.flushes" "{operation}" "Cache flushes asked for": Flushes;
        Sum "cgmeter.disk.flush.time" "s" "Time that those flushes took, summed": FlushNs;
        Gauge "cgmeter.cpu.cache.occupancy" "By" "Last-level cache in use": LlcBytes;
        Sum "cgmeter.memory.traffic" "By" ["cgmeter.memory.locality"]
            "Traffic between that cache and `local` or `remote` memory":
            LocalMemoryBytes = "local", RemoteMemoryBytes = "remote";
    }
}

/// Where a field comes from, which decides when it is absent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The programs on the scheduler's tracepoints. Every workload has these, if only as zero.
    Scheduler,
    /// The same programs. A workload has these only once the overhead budget has made them skip a wait.
    Budget,
    /// The same programs. A workload has each of these only once that kind of stall has occurred.
    Stalls,
    /// The listing of tasks, and their exits. A workload has each of these only once it has occurred.
    States,
    /// `cpu.stat`, for a workload that has a quota.
    CpuQuota,
    /// The samples of sockets and pipes. A workload has each of these only once it has occurred.
    Replies,
    /// One of the sources that `--source` enables.
    OptInSource,
}

/// What OpenTelemetry needs to know of a metric.
#[derive(Debug, PartialEq, Eq)]
pub struct Instrument {
    pub name: &'static str,
    pub kind: InstrumentKind,
    pub unit: &'static str,
    /// The attribute that tells this metric's series apart, if it has several.
    pub attribute: Option<&'static str>,
    pub description: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstrumentKind {
    Sum,
    Gauge,
    /// The histogram of waits. Its field is the sum of them, each at its full length.
    Histogram,
}

/// A metric that has a series for each of these fields.
pub struct FieldMetric {
    pub instrument: Instrument,
    pub fields: &'static [Field],
}

struct FieldInfo {
    origin: Origin,
    kind: InstrumentKind,
    unit: &'static str,
    label: Option<&'static str>,
    cause: Option<&'static str>,
    json: Option<&'static str>,
    csv: Option<&'static str>,
}

impl Field {
    /// The parts of a wait that are no named workload's doing. `docs/accuracy.md` defines them.
    pub const BLAME: [Self; 4] = [BlameSelfNs, BlameThrottledNs, BlameOthersNs, BlameUnknownNs];

    /// The columns of `/proc/net/dev`, in its order.
    #[rustfmt::skip]
    pub const NETWORK: &[Self] = &[
        RxBytes, RxPackets, RxErrors, RxDrops, RxFifo, RxFrame, RxCompressed, RxMulticast,
        TxBytes, TxPackets, TxErrors, TxDrops, TxFifo, TxCollisions, TxCarrier, TxCompressed,
    ];
    pub const PRESSURE: &[Self] =
        &[CpuSomeNs, CpuFullNs, MemorySomeNs, MemoryFullNs, IoSomeNs, IoFullNs];
    pub const DISK: &[Self] =
        &[Reads, ReadBytes, ReadNs, Writes, WriteBytes, WriteNs, Flushes, FlushNs];
    pub const PAGING: &[Self] = &[SwapInBytes, SwapOutBytes, MajorFaults, MinorFaults];
    pub const BALLOON: &[Self] = &[ActualBytes, AvailableBytes, UnusedBytes];

    pub fn from_origin(origin: Origin) -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(move |field| field.origin() == origin)
    }

    /// Its name in the stores and under `resources`, such as `cpu_ns`. It must never change.
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn origin(self) -> Origin {
        self.info().origin
    }

    pub fn is_gauge(self) -> bool {
        self.info().kind == InstrumentKind::Gauge
    }

    pub fn unit(self) -> &'static str {
        self.info().unit
    }

    pub fn instrument(self) -> &'static Instrument {
        let metric = METRICS.iter().find(|metric| metric.fields.contains(&self));
        &metric.expect("the table declares each field within a metric").instrument
    }

    /// The value of its metric's attribute.
    pub fn label(self) -> Option<&'static str> {
        self.info().label
    }

    /// For a part of a stall, the value of `cgmeter.blame.cause`.
    pub fn cause(self) -> Option<&'static str> {
        self.info().cause
    }

    /// Its key in `stat`'s JSON. With a dot, it is within an object.
    pub fn json(self) -> Option<&'static str> {
        self.info().json
    }

    pub fn csv(self) -> Option<&'static str> {
        self.info().csv
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_field_is_a_series_of_its_own_and_is_named_for_its_unit() {
        let mut seen = HashSet::new();
        for FieldMetric { instrument, fields } in METRICS {
            for field in *fields {
                let name = field.name();
                assert!(
                    seen.insert((instrument.name, field.label(), field.cause())),
                    "{name} shares its series"
                );
                assert_eq!(instrument.attribute.is_some(), field.label().is_some(), "{name}");
                assert_eq!(field.unit() == "s", name.ends_with("_ns"), "{name}");
                assert_eq!(field.unit() == "By", name.ends_with("_bytes"), "{name}");
            }
        }
    }
}
