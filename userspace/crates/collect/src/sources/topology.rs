//! Which CPUs share a core, and which a cache.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use cgmeter_events::cpu_list;
use cgmeter_model::SharedPart;

/// The CPUs of one last-level cache.
#[derive(Clone, Debug, PartialEq)]
pub struct CacheDomain {
    pub cpus: Vec<u32>,
    /// For each of them, the first CPU of its core.
    pub cores: Vec<u32>,
    /// What the CPUs share. A package stands in where the firmware declares no cache beyond a core's, as on many Arm servers and VMs.
    pub shared: SharedPart,
}

pub fn cache_domains(sysfs: &Path, online: &[u32]) -> Vec<CacheDomain> {
    let mut domains = BTreeMap::<_, CacheDomain>::new();
    for &cpu in online {
        let dir = sysfs.join(format!("devices/system/cpu/cpu{cpu}"));
        let list = |path: &Path| cpu_list(fs::read_to_string(path).ok()?.trim());
        let core = list(&dir.join("topology/thread_siblings_list")).unwrap_or(vec![cpu]);
        let caches = fs::read_dir(dir.join("cache")).into_iter().flatten().flatten();
        let widest = caches
            .filter_map(|cache| list(&cache.path().join("shared_cpu_list")))
            .max_by_key(Vec::len);
        let (sharers, shared) = match widest.filter(|sharers| sharers.len() > core.len()) {
            Some(sharers) => (sharers, SharedPart::Cache),
            None => (
                list(&dir.join("topology/core_siblings_list")).unwrap_or_default(),
                SharedPart::Package,
            ),
        };
        let domain = domains.entry(sharers).or_insert(CacheDomain {
            cpus: Vec::new(),
            cores: Vec::new(),
            shared,
        });
        domain.cpus.push(cpu);
        domain.cores.push(core.first().copied().unwrap_or(cpu));
    }
    domains.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Eight CPUs in one package, numbered as on x86: CPU 4 is the second thread of CPU 0's core.
    fn check(last_level: impl Fn(u32) -> String) -> Vec<CacheDomain> {
        let sysfs = tempfile::tempdir().unwrap();
        for cpu in 0..8 {
            let core = format!("{},{}\n", cpu % 4, cpu % 4 + 4);
            for (file, text) in [
                ("topology/thread_siblings_list", core.clone()),
                ("topology/core_siblings_list", "0-7\n".to_owned()),
                ("cache/index2/shared_cpu_list", core),
                ("cache/index3/shared_cpu_list", last_level(cpu)),
            ] {
                let path = sysfs.path().join(format!("devices/system/cpu/cpu{cpu}/{file}"));
                fs::create_dir_all(path.parent().unwrap())
                    .and_then(|()| fs::write(path, text))
                    .unwrap();
            }
        }
        cache_domains(sysfs.path(), &[0, 1, 2, 3, 4, 5, 6])
    }

    #[test]
    fn a_domain_is_a_cache_or_else_a_package() {
        let domain = |cpus: &[u32], shared| CacheDomain {
            cpus: cpus.to_vec(),
            cores: cpus.iter().map(|cpu| cpu % 4).collect(),
            shared,
        };
        let halves = check(|cpu| if cpu % 4 < 2 { "0-1,4-5" } else { "2-3,6-7" }.to_owned());
        assert_eq!(
            halves,
            [domain(&[0, 1, 4, 5], SharedPart::Cache), domain(&[2, 3, 6], SharedPart::Cache)]
        );
        assert_eq!(
            check(|cpu| cpu.to_string()),
            [domain(&[0, 1, 2, 3, 4, 5, 6], SharedPart::Package)]
        );
    }
}
