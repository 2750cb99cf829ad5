//! Which CPU this is, in the form that perf's tables go by. Arm's id is in sysfs, where
//! the events' own reader finds it.

use std::fs;

use cgmeter_events::CpuIdentity;

pub fn identify() -> CpuIdentity {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let cpuinfo = read("/proc/cpuinfo");
    let cpuid = x86(&cpuinfo).or_else(|| power(&cpuinfo));
    let cpuid = cpuid.or_else(|| s390(&read("/proc/sysinfo"), &read("/proc/service_levels")));
    let flags = field(&cpuinfo, "flags").unwrap_or_default();
    let is_guest = flags.split(' ').any(|flag| flag == "hypervisor");
    CpuIdentity { cpuid, tsc_hz: tsc_hz(), is_guest }
}

/// The value on the first `key: value` line.
fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(found, _)| found.trim() == key).map(|(_, value)| value.trim())
}

fn x86(cpuinfo: &str) -> Option<String> {
    let number = |key| field(cpuinfo, key)?.parse::<u32>().ok();
    let vendor = field(cpuinfo, "vendor_id")?;
    let family = number("cpu family")?;
    let model = number("model")?;
    let stepping = number("stepping").unwrap_or(0);
    Some(format!("{vendor}-{family}-{model:X}-{stepping:X}"))
}

fn power(cpuinfo: &str) -> Option<String> {
    let (_, version) = field(cpuinfo, "revision")?.split_once("pvr ")?;
    Some(format!("0x{}", version.replace([' ', ')'], "")))
}

fn s390(sysinfo: &str, service_levels: &str) -> Option<String> {
    let mut parts = vec![field(sysinfo, "Manufacturer")?, field(sysinfo, "Type")?];
    parts.extend(field(sysinfo, "Model")?.split_whitespace());
    let facility = service_levels.lines().find(|line| line.contains("Counter facility"));
    let settings = facility.into_iter().flat_map(str::split_whitespace);
    parts.extend(settings.filter_map(|setting| Some(setting.split_once('=')?.1)));
    Some(parts.join(","))
}

/// The crystal's frequency times the TSC's ratio to it, or else the base frequency.
#[cfg(target_arch = "x86_64")]
fn tsc_hz() -> Option<f64> {
    use std::arch::x86_64::__cpuid;
    const TSC_LEAF: u32 = 0x15;
    const FREQUENCY_LEAF: u32 = 0x16;
    // Leaf 0 gives the highest leaf that this CPU has.
    let leaf = |leaf| (__cpuid(0).eax >= leaf).then(|| __cpuid(leaf));
    let exact =
        leaf(TSC_LEAF).map(|tsc| f64::from(tsc.ecx) * f64::from(tsc.ebx) / f64::from(tsc.eax));
    let base = leaf(FREQUENCY_LEAF).map(|mhz| f64::from(mhz.eax) * 1e6);
    [exact, base].into_iter().flatten().find(|hz| hz.is_normal())
}

#[cfg(not(target_arch = "x86_64"))]
fn tsc_hz() -> Option<f64> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_architecture_s_files_give_perf_s_id() {
        let intel = "vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel name\t: Xeon\n\
                     model\t\t: 85\nstepping\t: 11\n";
        assert_eq!(x86(intel).unwrap(), "GenuineIntel-6-55-B");
        assert_eq!(x86("vendor_id       : IBM/S390\n"), None);
        assert_eq!(power("revision\t: 2.2 (pvr 004e 1202)\n").unwrap(), "0x004e1202");
        let sysinfo = "Manufacturer:  IBM\nType:  2964\nModel:  400   N96\n";
        let levels = "CPU-MF: Counter facility: version=1.4 authorization=002f\n";
        assert_eq!(s390(sysinfo, levels).unwrap(), "IBM,2964,400,N96,1.4,002f");
    }
}
