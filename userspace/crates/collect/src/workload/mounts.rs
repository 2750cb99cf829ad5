//! Which cgroup file systems are mounted where.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub point: PathBuf,
    /// Each hierarchy has a device of its own, however often it is mounted.
    pub device: u64,
    /// The options of a v1 mount, among which are its controllers. `None` for cgroup2.
    v1_options: Option<String>,
}

impl Mount {
    pub fn is_v1(&self) -> bool {
        self.v1_options.is_some()
    }

    /// Whether it is the v1 hierarchy of `controller`.
    pub fn has(&self, controller: &str) -> bool {
        self.v1_options.as_ref().is_some_and(|options| lists(options, controller))
    }
}

/// The cgroup mounts in `/proc/self/mountinfo`.
pub fn parse(mountinfo: &[u8]) -> Vec<Mount> {
    // ID PARENT MAJOR:MINOR ROOT POINT OPTIONS [TAG...] - TYPE SOURCE SUPER_OPTIONS
    let mount = |line: &[u8]| {
        let mut fields = line.split(|byte| *byte == b' ');
        let (major, minor) = str::from_utf8(fields.nth(2)?).ok()?.split_once(':')?;
        let device = rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?);
        let point = unescape(fields.nth(1)?);
        let mut fields = fields.skip_while(|field| *field != b"-");
        let v1_options = match fields.nth(1)? {
            b"cgroup2" => None,
            b"cgroup" => Some(String::from_utf8_lossy(fields.nth(1)?).into_owned()),
            _ => return None,
        };
        Some(Mount { point, device, v1_options })
    };
    mountinfo.split(|byte| *byte == b'\n').filter_map(mount).collect()
}

/// The kernel's number for the v1 hierarchy of `controller`, from `/proc/self/cgroup`.
pub fn hierarchy_id(memberships: &str, controller: &str) -> Option<u32> {
    memberships.lines().find_map(|line| {
        let mut fields = line.split(':');
        let id = fields.next()?.parse().ok()?;
        lists(fields.next()?, controller).then_some(id)
    })
}

fn lists(list: &str, item: &str) -> bool {
    list.split(',').any(|listed| listed == item)
}

/// Undoes the octal `\ooo` that `mountinfo` writes for blanks and backslashes.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn mounts_go_by_their_type_and_options_whatever_their_names() {
        let mounts = parse(
            b"36 25 0:32 / /sys/fs/cgroup rw - tmpfs cgroup rw\n\
            37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup2 rw,cpuset,cpuacct\n\
            46 36 0:42 /../.. /host/my\\040cgroups rw shared:4 master:1 - cgroup2 none rw\n",
        );
        let [v1, v2] = &mounts[..] else { panic!("{mounts:?}") };
        assert_eq!([v1.is_v1(), v1.has("cpuacct"), v1.has("cpu")], [true, true, false]);
        assert_eq!((v2.is_v1(), &*v2.point, v2.device), (false, Path::new("/host/my cgroups"), 42));
    }

    #[test]
    fn a_hierarchy_is_found_by_any_of_its_controllers() {
        let memberships = "5:cpuset:/cpu\n4:cpuacct,cpu:/a:b\n1:name=systemd:/\n0::/\n";
        let ids = ["cpu", "cpuacct", "perf_event"].map(|name| hierarchy_id(memberships, name));
        assert_eq!(ids, [Some(4), Some(4), None]);
    }
}
