//! The source `network`: the 16 columns of `/proc/net/dev`, for each workload that has a
//! network namespace or tap devices to itself.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use cgmeter_abi::CgroupId;
use cgmeter_abi::profile::ListedTask;
use cgmeter_model::Field;

use super::files;
use super::status::ReadOutcome;
use super::subtrees::{Subtree, Subtrees};

/// The pid of `kthreadd`, which is always in the host's namespace.
const HOST_TASK: u32 = 2;

/// Where each of a guest's columns is among its tap's: what one receives, the other has
/// sent. Frame, multicast, collision and carrier counts have no opposite, and stay.
const MIRRORED: [usize; 16] = [8, 9, 10, 11, 12, 5, 15, 7, 0, 1, 2, 3, 4, 13, 14, 6];

/// A VM's open files are searched again once it has doubled its age, or after this long.
const SEARCH_PERIOD_NS: u64 = 10_000_000_000;

type Counters = [u64; 16];
type Interfaces = HashMap<String, Counters>;

pub struct Network {
    proc_root: PathBuf,
    /// The last reading of each namespace that has tasks, by its cookie.
    last: HashMap<u64, Interfaces>,
    /// The inode numbers of namespaces that are kept by a mount, as `ip netns` does, and
    /// so may have had traffic that we did not see. `None` until the baseline is taken.
    dormant: Option<HashSet<u64>>,
    /// The inode number of each namespace in `last`, by its cookie.
    inodes: HashMap<u64, u64>,
    /// The tap devices of each emulator, by its subtree and pid.
    taps: HashMap<(CgroupId, u32), Taps>,
}

/// One process's tap devices.
struct Taps {
    names: HashSet<String>,
    search_at_mono_ns: u64,
}

impl Network {
    pub fn new(proc_root: &Path) -> Self {
        Self {
            proc_root: proc_root.to_owned(),
            last: HashMap::new(),
            dormant: None,
            inodes: HashMap::new(),
            taps: HashMap::new(),
        }
    }

    pub fn read(&mut self, subtrees: &mut Subtrees, mono_ns: u64) -> ReadOutcome {
        let host = subtrees.tasks().find(|(_, task)| task.tid == HOST_TASK).map(|(_, task)| *task);
        let host = host.ok_or("the host's tasks are out of sight; run in its PID namespace")?;
        let unreadable = format!("cannot read {}; check --proc-root", self.dev(&host).display());
        let owners = owners(subtrees, host.net_cookie);
        let readers = owners.values().map(|(_, task)| task).chain([&host]);
        let mut deltas: HashMap<_, _> =
            readers.filter_map(|task| Some((task.net_cookie, self.deltas(task)?))).collect();
        self.forget(|cookie| cookie != host.net_cookie && !owners.contains_key(&cookie));
        if !deltas.contains_key(&host.net_cookie) {
            return Err(unreadable);
        }

        let mut known = std::mem::take(&mut self.taps);
        let mut is_denied = false;
        let mut have_taps = HashSet::new();
        for (position, subtree) in subtrees.list.iter_mut().enumerate() {
            for process in emulators(subtree) {
                let key = (subtree.id, process.tid);
                let fresh = known.remove(&key).filter(|taps| mono_ns < taps.search_at_mono_ns);
                let taps = match fresh.map_or_else(|| self.search(&process, mono_ns), Ok) {
                    Ok(taps) => taps,
                    Err(err) => {
                        is_denied |= err.kind() == std::io::ErrorKind::PermissionDenied;
                        continue;
                    }
                };
                // A tap is taken out as it is counted. Other processes may hold it too, and its
                // namespace may be another workload's.
                if let Some(interfaces) = deltas.get_mut(&process.net_cookie) {
                    for delta in taps.names.iter().filter_map(|name| interfaces.remove(name)) {
                        add_to(subtree, &MIRRORED.map(|column| delta[column]));
                    }
                }
                if !taps.names.is_empty() {
                    have_taps.insert(position);
                }
                self.taps.insert(key, taps);
            }
        }
        for (position, subtree) in subtrees.list.iter_mut().enumerate() {
            if have_taps.contains(&position) {
                continue;
            }
            let cookies: HashSet<_> = subtree.tasks.iter().map(|task| task.net_cookie).collect();
            for cookie in cookies {
                let is_owner = owners.get(&cookie).is_some_and(|(owner, _)| *owner == position);
                if is_owner && let Some(interfaces) = deltas.get(&cookie) {
                    for delta in interfaces.values() {
                        add_to(subtree, delta);
                    }
                }
            }
        }
        let remedy =
            "a VM's tap devices cannot be found; grant CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH";
        Ok(if is_denied { Some(remedy.to_owned()) } else { None })
    }

    /// Whether a VM's traffic through this device is counted here.
    pub fn has_tap(&self, name: &str) -> bool {
        self.taps.values().any(|taps| taps.names.contains(name))
    }

    fn dev(&self, task: &ListedTask) -> PathBuf {
        self.proc_root.join(format!("{}/net/dev", task.tid))
    }

    /// The deltas of each interface of a task's namespace. At a baseline there are none.
    fn deltas(&mut self, task: &ListedTask) -> Option<Interfaces> {
        let now = parse(&files::read(self.dev(task)).ok()?);
        self.inodes.insert(task.net_cookie, task.net_inode);
        let is_new = self.dormant.as_mut().is_some_and(|dormant| !dormant.remove(&task.net_inode));
        let before = self.last.insert(task.net_cookie, now.clone());
        if before.is_none() && !is_new {
            return Some(Interfaces::new());
        }
        let before = before.unwrap_or_default();
        let delta = |(name, now): (String, Counters)| {
            // Counters that fall are those of a new device with an old name.
            let is_same_device =
                |before: &&Counters| before.iter().zip(&now).all(|(then, now)| then <= now);
            let before = before.get(&name).filter(is_same_device).unwrap_or(&[0; 16]);
            (name, std::array::from_fn(|column| now[column] - before[column]))
        };
        Some(now.into_iter().map(delta).collect())
    }

    /// Drops the namespaces whose tasks have gone, and notes those that outlive them.
    fn forget(&mut self, is_empty: impl Fn(u64) -> bool) {
        let known = self.last.len();
        self.last.retain(|cookie, _| !is_empty(*cookie));
        let emptied: HashSet<_> =
            self.inodes.extract_if(|cookie, _| is_empty(*cookie)).map(|(_, inode)| inode).collect();
        if self.dormant.is_some() && self.last.len() == known {
            return;
        }
        let mounts = files::read(self.proc_root.join("1/mountinfo")).unwrap_or_default();
        let inode = |line: &str| {
            line.split(' ').nth(3)?.strip_prefix("net:[")?.strip_suffix(']')?.parse::<u64>().ok()
        };
        let was_dormant = |inode: &u64| match &self.dormant {
            Some(dormant) => dormant.contains(inode) || emptied.contains(inode),
            None => true,
        };
        self.dormant = Some(mounts.lines().filter_map(inode).filter(was_dormant).collect());
    }

    /// Finds the tap devices among a process's open files.
    fn search(&self, process: &ListedTask, mono_ns: u64) -> std::io::Result<Taps> {
        let dir = self.proc_root.join(process.tid.to_string());
        let mut names = HashSet::new();
        for entry in fs::read_dir(dir.join("fd"))?.flatten() {
            match fs::read_link(entry.path()) {
                Ok(target) if target == Path::new("/dev/net/tun") => {
                    let info = files::read(dir.join("fdinfo").join(entry.file_name()))?;
                    let name = info.lines().find_map(|line| line.strip_prefix("iff:"));
                    names.extend(name.map(|name| name.trim().to_owned()));
                }
                Err(err) if err.kind() == std::io::ErrorKind::PermissionDenied => return Err(err),
                _ => {}
            }
        }
        let age_ns = mono_ns.saturating_sub(process.start_mono_ns);
        Ok(Taps { names, search_at_mono_ns: mono_ns + age_ns.min(SEARCH_PERIOD_NS) })
    }
}

/// For each namespace but the host's, the one subtree that it counts for and a task in it. The
/// oldest process decides, which in a pod is the sandbox. A runtime's threads visit their
/// containers' namespaces, and so come last.
fn owners(subtrees: &Subtrees, host_cookie: u64) -> HashMap<u64, (usize, ListedTask)> {
    let rank = |position: usize, task: &ListedTask| {
        let subtree = &subtrees.list[position];
        (
            !subtree.included,
            !subtree.is_container_or_vm(),
            task.tid != task.tgid,
            task.start_mono_ns,
        )
    };
    let mut owners = HashMap::new();
    for (position, task) in subtrees.tasks() {
        if ![0, host_cookie].contains(&task.net_cookie) {
            let owner = owners.entry(task.net_cookie).or_insert((position, *task));
            if rank(position, task) < rank(owner.0, &owner.1) {
                *owner = (position, *task);
            }
        }
    }
    owners
}

/// The processes of a VM. Any other subtree has none.
fn emulators(subtree: &Subtree) -> Vec<ListedTask> {
    if !subtree.included || subtree.kind != "vm" {
        return Vec::new();
    }
    subtree.tasks.iter().filter(|task| task.tid == task.tgid).copied().collect()
}

fn add_to(subtree: &mut Subtree, delta: &Counters) {
    for (field, amount) in Field::NETWORK.iter().zip(delta) {
        subtree.usage.increase(*field, *amount);
    }
}

/// Every interface but loopback, whose traffic never leaves the workload.
fn parse(dev: &str) -> Interfaces {
    let interface = |line: &str| {
        let (name, columns) =
            line.trim_start().split_once(':').filter(|(name, _)| *name != "lo")?;
        let columns: Vec<u64> = columns.split_ascii_whitespace().flat_map(str::parse).collect();
        Some((name.to_owned(), columns.try_into().ok()?))
    };
    dev.lines().filter_map(interface).collect()
}

#[cfg(test)]
mod tests {
    use cgmeter_model::Field::*;
    use cgmeter_model::Usage;

    use super::*;
    use crate::sources::subtrees::{listed_task, tree};

    const HOST: u64 = 1;

    struct FakeProc {
        dir: tempfile::TempDir,
        network: Network,
    }

    impl FakeProc {
        fn new(written: &[(&str, &str)]) -> Self {
            let dir = tempfile::tempdir().unwrap();
            files::write(dir.path(), &[("2/net/dev", "")]);
            files::write(dir.path(), written);
            let network = Network::new(dir.path());
            Self { dir, network }
        }

        /// Gives each of a task's interfaces the columns `n`, `2n`, `3n` and so on.
        fn count(&self, tid: u32, interfaces: &[(&str, u64)]) {
            let line = |(name, n): &(&str, u64)| {
                let columns: String = (1..=16).map(|column| format!(" {}", column * n)).collect();
                format!("{name:>6}:{columns}\n")
            };
            let lines: String = interfaces.iter().chain(&[("lo", 999)]).map(line).collect();
            let text = format!("Inter-| Receive | Transmit\n face |bytes packets\n{lines}");
            files::write(self.dir.path(), &[(&format!("{tid}/net/dev"), &text)]);
        }

        /// The usage of `/a`, `/b` and a VM, whose ids are 2, 3 and 4.
        fn read(&mut self, tasks: &[ListedTask]) -> Vec<Usage> {
            let mut subtrees = Subtrees::of(&tree(&["/a", "/b", "/vm"], None));
            subtrees.list[3].kind = "vm";
            subtrees.add_tasks([tasks, &[listed_task(1, HOST_TASK, HOST)]].concat());
            assert_eq!(self.network.read(&mut subtrees, 0), Ok(None));
            subtrees.list.into_iter().skip(1).map(|subtree| subtree.usage).collect()
        }

        fn received(&mut self, tasks: &[ListedTask]) -> [Option<u64>; 2] {
            let usage = self.read(tasks);
            [0, 1].map(|position| usage[position].get(RxBytes))
        }
    }

    #[test]
    fn a_namespace_counts_once_and_the_hosts_for_nobody() {
        let mut host = FakeProc::new(&[]);
        let (sandbox, app) = (listed_task(2, 10, 7), listed_task(3, 11, 7));
        host.count(10, &[("eth0", 100), ("net1", 50)]);
        assert_eq!(host.received(&[app, sandbox]), [None, None]);
        host.count(10, &[("eth0", 103), ("net1", 20), ("net2", 400)]);
        assert_eq!(host.received(&[app, sandbox]), [Some(423), None]);
        host.count(11, &[("eth0", 108)]);
        host.count(HOST_TASK, &[("eth0", 5)]);
        assert_eq!(host.received(&[app, listed_task(2, 12, HOST)]), [None, Some(5)]);
    }

    #[test]
    fn a_new_namespace_counts_from_zero_but_one_kept_by_a_mount_does_not() {
        let mut host = FakeProc::new(&[("1/mountinfo", "9 8 0:4 net:[8] /run/netns/x rw - nsfs")]);
        let tasks = [listed_task(2, 10, 7), listed_task(3, 11, 8)];
        host.read(&[]);
        [10, 11].into_iter().for_each(|tid| host.count(tid, &[("eth0", 100)]));
        assert_eq!(host.received(&tasks), [Some(100), None]);
        assert_eq!(host.received(&tasks), [Some(0), Some(0)]);
        host.read(&tasks[..1]);
        assert_eq!(host.received(&tasks), [Some(0), None]);
    }

    #[test]
    fn a_vm_gets_its_own_taps_in_its_guests_direction() {
        let mut host = FakeProc::new(&[("10/fdinfo/5", "pos:\t0\niff:\tvnet3\n"), ("10/fd/0", "")]);
        std::os::unix::fs::symlink("/dev/net/tun", host.dir.path().join("10/fd/5")).unwrap();
        host.read(&[]);
        host.count(HOST_TASK, &[("vnet3", 1), ("vnet4", 100)]);
        let vm = host.read(&[listed_task(4, 10, HOST)]).remove(2);
        let columns: Vec<_> = Field::NETWORK.iter().map(|column| vm.or_zero(*column)).collect();
        assert_eq!(columns, [9, 10, 11, 12, 13, 6, 16, 8, 1, 2, 3, 4, 5, 14, 15, 7]);
    }

    #[test]
    fn a_tap_counts_once_whoever_else_holds_it_or_owns_its_namespace() {
        let mut host = FakeProc::new(&[]);
        for pid in [11, 12] {
            let written =
                [(&*format!("{pid}/fdinfo/5"), "iff:\ttap0\n"), (&format!("{pid}/fd/0"), "")];
            files::write(host.dir.path(), &written);
            std::os::unix::fs::symlink("/dev/net/tun", host.dir.path().join(format!("{pid}/fd/5")))
                .unwrap();
        }
        host.read(&[]);
        [10, 11].into_iter().for_each(|tid| host.count(tid, &[("tap0", 1)]));
        let tasks = [listed_task(2, 10, 7), listed_task(4, 11, 7), listed_task(4, 12, 7)];
        let received = host.read(&tasks).into_iter().map(|usage| usage.get(RxBytes));
        assert_eq!(Vec::from_iter(received), [None, None, Some(9)]);
    }
}
