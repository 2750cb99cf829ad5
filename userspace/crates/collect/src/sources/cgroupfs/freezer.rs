//! The files that freeze a cgroup. A host can have the freezers of both versions.

use cgmeter_model::{CgroupPath, PausedBy};

use super::CgroupDir;
use crate::workload::Controller;

#[derive(Clone, Default)]
pub struct FreezerFiles {
    pub(super) v1: Option<Controller>,
    pub(super) v2: Option<Controller>,
}

impl FreezerFiles {
    /// The nearest of a cgroup and its ancestors that was itself told to freeze. Thawing one below it
    /// does nothing.
    pub fn frozen_cgroup(&self, path: &CgroupPath, by: PausedBy) -> Option<CgroupPath> {
        let (controller, file) = match by {
            PausedBy::FreezerV1 => (&self.v1, "freezer.self_freezing"),
            PausedBy::FreezerV2 => (&self.v2, "cgroup.freeze"),
            PausedBy::Sigstop | PausedBy::JobControl | PausedBy::Tracer => return None,
        };
        path.ancestors().find(|cgroup| {
            CgroupDir::of(controller, cgroup).and_then(|dir| dir.number(file)) == Some(1)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::cgroupfs::CgroupFs;
    use crate::sources::files;

    #[test]
    fn each_freezer_has_its_own_frozen_ancestor() {
        let root = tempfile::tempdir().unwrap();
        let contents = [
            ("slice/cgroup.freeze", "1\n"),
            ("slice/pod/cgroup.freeze", "0\n"),
            ("slice/pod/freezer.self_freezing", "1\n"),
            ("slice/pod/app/freezer.self_freezing", "0\n"),
        ];
        files::write(root.path(), &contents);
        let freezer = CgroupFs::at(root.path(), false).freezer;
        let found = [PausedBy::FreezerV2, PausedBy::FreezerV1, PausedBy::Sigstop]
            .map(|by| freezer.frozen_cgroup(&"/slice/pod/app".into(), by));
        assert_eq!(found, [Some("/slice".into()), Some("/slice/pod".into()), None]);
    }
}
