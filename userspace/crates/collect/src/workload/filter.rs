//! The patterns of `--include`, `--exclude` and `--split`, which choose cgroups by their paths.

use globset::{Glob, GlobBuilder, GlobSet};

use super::CgroupPath;

#[derive(Default)]
pub struct Filter {
    include: GlobSet,
    exclude: GlobSet,
    pub split: GlobSet,
}

/// Which lists have matched a cgroup or one of its ancestors.
#[derive(Clone, Copy, Default)]
pub struct Matched {
    include: bool,
    exclude: bool,
}

impl Filter {
    pub fn new(include: &[Glob], exclude: &[Glob]) -> Result<Self, globset::Error> {
        let include = GlobSet::new(include)?;
        let exclude = GlobSet::new(exclude)?;
        Ok(Self { include, exclude, split: GlobSet::empty() })
    }

    /// Parses a pattern of `--include` or `--exclude`. A backslash is literal, since systemd puts
    /// them in names.
    pub fn parse_glob(pattern: &str) -> Result<Glob, globset::Error> {
        let trimmed = pattern.strip_suffix('/').filter(|rest| !rest.is_empty());
        GlobBuilder::new(trimmed.unwrap_or(pattern)).backslash_escape(false).build()
    }

    /// Parses a pattern of `--split`. Here `*` stays within one name, or a pattern for jobs would
    /// split each job's parts off too. At the start it also stands for any cgroups above.
    pub fn parse_split(pattern: &str) -> Result<Glob, globset::Error> {
        let above = if pattern.starts_with('*') { "**/" } else { "" };
        let pattern = format!("{above}{}", pattern.trim_end_matches('/'));
        GlobBuilder::new(&pattern).backslash_escape(false).literal_separator(true).build()
    }

    pub fn matched(&self, path: &CgroupPath, parent: Matched) -> Matched {
        Matched {
            include: parent.include || self.include.is_match(path.as_path()),
            exclude: parent.exclude || self.exclude.is_match(path.as_path()),
        }
    }

    /// Decides from the path alone, for a cgroup whose ancestors have not been matched already.
    pub fn admits_path(&self, path: &CgroupPath) -> bool {
        let own = self.matched(path, Matched::default());
        let with_ancestors =
            path.ancestors().skip(1).fold(own, |below, above| self.matched(&above, below));
        self.admits(with_ancestors)
    }

    pub fn admits(&self, matched: Matched) -> bool {
        (matched.include || self.include.is_empty()) && !matched.exclude
    }
}
