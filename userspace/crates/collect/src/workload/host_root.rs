//! Symbolic links below `--host-root`, whose absolute targets mean the host's root and not ours.

use std::fs;
use std::path::{Component, Path, PathBuf};

/// The most links to follow in one lookup, which is the kernel's limit too.
const MOST_LINKS: u32 = 40;

#[derive(Clone, Default)]
pub struct HostRoot(pub PathBuf);

impl HostRoot {
    /// `path`, with its links followed as the host would follow them. One that is not below the
    /// root stays as it is. `openat2` can do this, but `RestrictSUIDSGID` in our unit forbids it.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        let Ok(rest) = path.strip_prefix(&self.0) else { return path.to_owned() };
        let is_our_own_root = self.0.parent().is_none();
        if is_our_own_root {
            return path.to_owned();
        }
        let mut reached = self.0.clone();
        let mut links_left = MOST_LINKS;
        self.follow(&mut reached, rest, &mut links_left);
        reached
    }

    fn follow(&self, reached: &mut PathBuf, path: &Path, links_left: &mut u32) {
        for component in path.components() {
            match component {
                Component::RootDir => reached.clone_from(&self.0),
                Component::ParentDir if *reached != self.0 => {
                    reached.pop();
                }
                Component::Normal(name) => match fs::read_link(reached.join(name)) {
                    Ok(target) if *links_left > 0 => {
                        *links_left -= 1;
                        self.follow(reached, &target, links_left);
                    }
                    _ => reached.push(name),
                },
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_link_leads_out_of_the_root() {
        let dir = tempfile::tempdir().unwrap();
        let root = HostRoot(dir.path().to_owned());
        fs::create_dir(root.0.join("log")).unwrap();
        for (link, target) in
            [("log/pods", "/big/pods"), ("big", "../../../disk"), ("loop", "/loop")]
        {
            symlink(target, root.0.join(link)).unwrap();
        }
        assert_eq!(root.resolve(&root.0.join("log/pods/a")), root.0.join("disk/pods/a"));
        assert_eq!(root.resolve(&root.0.join("loop")), root.0.join("loop"));
        assert_eq!(root.resolve("/elsewhere".as_ref()), Path::new("/elsewhere"));
    }
}
