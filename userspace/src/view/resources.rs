//! The figures of the opt-in sources, in words, for `why` and `top`.

use cgmeter_model::{Field, Row};

use super::figures::{bytes, count, duration, percent, plural};

/// A phrase for each figure that is not zero, such as `139kB resident` or `CPU pressure 15%`.
/// `row` is the sum of `member_count` workloads.
pub fn phrases(row: &Row, member_count: usize) -> Vec<String> {
    let nonzero = row.usage.resources().filter(|(_, value)| *value != 0);
    nonzero.map(|(field, value)| phrase(row, member_count, field, value)).collect()
}

fn phrase(row: &Row, member_count: usize, field: Field, value: u64) -> String {
    let amount = match field.unit() {
        "s" => duration(value),
        "By" => bytes(value),
        _ => count(value),
    };
    let counted = |noun: &str| format!("{amount} {noun}{}", plural(value));
    // The stalls of several workloads can overlap, so their sum is no share of the time.
    let pressure = |kind: &str| match member_count {
        1 => format!("{kind} pressure {}", percent(row.share(value))),
        _ => format!("{kind} pressure for {amount} in all"),
    };
    match field {
        Field::Runs => counted("run") + " on a CPU",
        Field::RealNs => format!("{amount} user and system"),
        Field::VirtualNs => format!("{amount} scheduler runtime"),
        Field::IoDelays => counted("I/O delay"),
        Field::SwapDelays => counted("swap-in delay"),
        Field::ReclaimDelays => counted("reclaim delay"),
        Field::IoDelayNs => format!("{amount} in I/O delays"),
        Field::SwapDelayNs => format!("{amount} in swap-in delays"),
        Field::ReclaimDelayNs => format!("{amount} in reclaim delays"),

        Field::RssBytes => format!("{amount} resident"),
        Field::ActualBytes => format!("{amount} memory allowed"),
        Field::AvailableBytes => format!("{amount} memory capacity"),
        Field::UnusedBytes => format!("{amount} memory unused"),
        Field::SwapInBytes => format!("{amount} swapped in"),
        Field::SwapOutBytes => format!("{amount} swapped out"),
        Field::MajorFaults => counted("major fault"),
        Field::MinorFaults => counted("minor fault"),

        Field::CpuSomeNs => pressure("CPU"),
        Field::MemorySomeNs => pressure("memory"),
        Field::IoSomeNs => pressure("I/O"),
        Field::CpuFullNs => pressure("full CPU"),
        Field::MemoryFullNs => pressure("full memory"),
        Field::IoFullNs => pressure("full I/O"),

        Field::RxBytes => format!("{amount} received"),
        Field::TxBytes => format!("{amount} sent"),
        Field::RxPackets => counted("packet") + " received",
        Field::TxPackets => counted("packet") + " sent",
        Field::RxErrors => counted("receive error"),
        Field::TxErrors => counted("send error"),
        Field::RxDrops => counted("drop") + " on receive",
        Field::TxDrops => counted("drop") + " on send",
        Field::RxFifo => counted("receive FIFO error"),
        Field::TxFifo => counted("send FIFO error"),
        Field::RxCompressed => format!("{amount} received compressed"),
        Field::TxCompressed => format!("{amount} sent compressed"),
        Field::RxFrame => counted("frame error"),
        Field::RxMulticast => counted("multicast packet"),
        Field::TxCollisions => counted("collision"),
        Field::TxCarrier => counted("carrier error"),

        Field::ReadBytes => format!("{amount} read from disk"),
        Field::WriteBytes => format!("{amount} written to disk"),
        Field::Reads => counted("disk read"),
        Field::Writes => counted("disk write"),
        Field::Flushes => counted("flush request"),
        Field::ReadNs => format!("{amount} in disk reads"),
        Field::WriteNs => format!("{amount} in disk writes"),
        Field::FlushNs => format!("{amount} in disk flushes"),

        Field::LlcBytes => format!("{amount} of LLC in use"),
        Field::LocalMemoryBytes => format!("{amount} local memory traffic"),
        Field::RemoteMemoryBytes => format!("{amount} remote memory traffic"),

        // A field that has no words here goes by its name.
        _ => format!("{} {amount}", field.name().replace("_ns", "_time").replace('_', " ")),
    }
}

#[cfg(test)]
mod tests {
    use cgmeter_testing::sample;

    use super::*;

    #[test]
    fn pressure_is_a_share_only_for_a_single_workload() {
        let second = |ns| sample::row(sample::cgroup("/web"), &[(Field::CpuSomeNs, ns)]);
        assert_eq!(phrases(&second(600_000_000), 1), ["CPU pressure 60%"]);
        assert_eq!(phrases(&second(1_800_000_000), 3), ["CPU pressure for 1.80s in all"]);
    }
}
