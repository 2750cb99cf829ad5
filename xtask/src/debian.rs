//! Debian packages: installed on this machine, or unpacked into the cache from
//! another suite or architecture.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{as_root, cache, finish};

/// Whether this run has updated the machine's lists. Holding it also keeps two threads from
/// installing at once, which dpkg would refuse.
static HOST_IS_UPDATED: Mutex<bool> = Mutex::new(false);

/// The private apt states that this run has updated.
static UPDATED_STATES: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// Installs whichever of `packages` are missing.
pub fn install(sh: &Shell, packages: &[&str]) -> Result<()> {
    let mut is_updated = HOST_IS_UPDATED.lock().expect("nothing panics while it holds this");
    let is_missing = |package: &&&str| {
        let status = cmd!(sh, "dpkg-query --status {package}").ignore_stderr().read();
        !status.is_ok_and(|status| status.contains("Status: install ok installed"))
    };
    let missing: Vec<_> = packages.iter().filter(is_missing).copied().collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("xtask: installing these Debian packages, as root: {}", missing.join(" "));
    let apt_get = |args: &[&str]| {
        let mut command = as_root("env");
        command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]).args(args);
        command
    };
    if !*is_updated {
        finish(&mut apt_get(&["update"])).context("updating apt's lists")?;
        *is_updated = true;
    }
    finish(apt_get(&["install", "--no-install-recommends"]).args(&missing))
        .with_context(|| format!("installing the Debian packages {missing:?}"))
}

/// One suite and architecture of the archive, with an apt state of its own.
pub struct Archive {
    options: Vec<String>,
}

impl Archive {
    pub fn open(sh: &Shell, suite: &str, arch: &str) -> Result<Self> {
        let folder = cache::root()?.join(format!("apt/{suite}-{arch}"));
        let state = folder.display();
        let options = [
            format!("Dir::State={state}"),
            format!("Dir::State::status={state}/status"),
            format!("Dir::Cache={state}"),
            format!("Dir::Etc::sourcelist={state}/sources.list"),
            "Dir::Etc::sourceparts=-".to_owned(),
            format!("APT::Architecture={arch}"),
            format!("APT::Architectures={arch}"),
            "APT::Sandbox::User=root".to_owned(),
            "Acquire::Languages=none".to_owned(),
        ];
        let archive = Self { options: options.map(|option| format!("-o{option}")).to_vec() };
        let mut updated = UPDATED_STATES.lock().expect("nothing panics while it holds this");
        if !updated.contains(&folder) {
            archive.update(sh, suite, &folder)?;
            updated.insert(folder);
        }
        Ok(archive)
    }

    fn update(&self, sh: &Shell, suite: &str, state: &Path) -> Result<()> {
        sh.create_dir(state.join("lists/partial"))?;
        sh.write_file(state.join("status"), "")?;
        let keyring = "/usr/share/keyrings/debian-archive-keyring.gpg";
        let source = format!("deb [signed-by={keyring}] {} {suite} main\n", mirror(sh, suite)?);
        sh.write_file(state.join("sources.list"), source)?;
        let options = &self.options;
        Ok(cmd!(sh, "apt-get -qq {options...} update").quiet().run()?)
    }

    pub fn unpack(&self, sh: &Shell, packages: &[&str], into: &Path) -> Result<()> {
        let options = &self.options;
        let downloads = sh.create_temp_dir()?;
        let _inside = sh.push_dir(downloads.path());
        cmd!(sh, "apt-get -qq {options...} download {packages...}").quiet().run()?;
        for package in sh.read_dir(".")? {
            cmd!(sh, "dpkg-deb --extract {package} {into}").quiet().run()?;
        }
        Ok(())
    }

    /// `packages`, and all that they depend on.
    pub fn needed_by(&self, sh: &Shell, packages: &[&str]) -> Result<Vec<String>> {
        let options = &self.options;
        let plan =
            cmd!(sh, "apt-get {options...} -s install --no-install-recommends {packages...}");
        let name = |line: &str| Some(line.strip_prefix("Inst ")?.split(' ').next()?.to_owned());
        Ok(plan.read()?.lines().filter_map(name).collect())
    }

    /// Unpacks the kernel that `metapackage` stands for, and returns the path of its image.
    pub fn unpack_kernel(&self, sh: &Shell, metapackage: &str, into: &Path) -> Result<PathBuf> {
        let package = self.kernel_behind(sh, metapackage)?;
        // Debian 14 began to split a kernel's package in parts.
        let parts = ["binary", "modules"].map(|part| package.replace("image", part));
        let options = &self.options;
        let binary = &parts[0];
        match cmd!(sh, "apt-cache {options...} show {binary}").ignore_stderr().read() {
            Ok(_) => self.unpack(sh, &parts.each_ref().map(String::as_str), into)?,
            Err(_) => self.unpack(sh, &[&package], into)?,
        }
        find(sh, into, "vmlinu[xz]*")?.context("the package holds no kernel")
    }

    /// The package that holds the kernel which `metapackage` stands for today.
    /// Point releases leave the archive, so no exact name would last.
    fn kernel_behind(&self, sh: &Shell, metapackage: &str) -> Result<String> {
        let options = &self.options;
        let depends = cmd!(sh, "apt-cache {options...} depends {metapackage}").read()?;
        let mut names = depends.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
        let image = names.find(|name| name.starts_with("linux-image-"));
        Ok(image.with_context(|| format!("{metapackage} depends on no kernel"))?.to_owned())
    }
}

/// The cache's folder `name`, holding `packages` of `suite` for `arch`.
pub fn unpacked(
    sh: &Shell,
    name: &str,
    (suite, arch): (&str, &str),
    packages: &[&str],
) -> Result<PathBuf> {
    cache::entry(name, |dir| Archive::open(sh, suite, arch)?.unpack(sh, packages, dir))
}

/// A file below `dir` whose name matches.
pub fn find(sh: &Shell, dir: &Path, pattern: &str) -> Result<Option<PathBuf>> {
    let found = cmd!(sh, "find {dir} -type f -name {pattern}").read()?;
    Ok(found.lines().next().map(PathBuf::from))
}

/// Where this machine gets `suite` from, or else the rest of Debian.
fn mirror(sh: &Shell, suite: &str) -> Result<String> {
    let format = "$(RELEASE) $(REPO_URI)";
    let targets = cmd!(sh, "apt-get indextargets --no-release-info --format {format}").read()?;
    let uri_of =
        |suite| targets.lines().find_map(|line| line.strip_prefix(suite)?.strip_prefix(' '));
    let uri = uri_of(suite).or_else(|| uri_of("bookworm"));
    Ok(uri.context("the test lab needs Debian 12 (bookworm) in apt's sources")?.to_owned())
}
