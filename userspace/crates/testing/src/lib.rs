//! What the unit tests of all the crates share: made-up intervals, golden files and outside data.

#![forbid(unsafe_code)]

pub mod arbitrary;
pub mod history;
pub mod incidents;
pub mod sample;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs};

use cgmeter_events::{Request, Resolver, Selection};
use proptest::test_runner::{Config, RngSeed};

/// Property tests try the same cases on every run.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(2026), failure_persistence: None, ..Config::default() }
}

/// A path in the folder of outside test data. A test that needs it is marked `#[ignore]`, and
/// `cargo xtask check` includes those if `CGMETER_TEST_DATA` is set.
pub fn data_path(name: &str) -> PathBuf {
    let folder = env::var_os("CGMETER_TEST_DATA");
    Path::new(&folder.expect("CGMETER_TEST_DATA must name the outside test data")).join(name)
}

pub fn data(name: &str) -> String {
    fs::read_to_string(data_path(name)).expect(name)
}

/// The contents of the test data's `NAME.tar.xz`, unpacked once a run beside the test binary.
pub fn unpacked(name: &str) -> PathBuf {
    static DONE: Mutex<BTreeMap<String, PathBuf>> = Mutex::new(BTreeMap::new());
    let archive = data_path(&format!("{name}.tar.xz"));
    let unpack = || {
        let dir = env::current_exe().unwrap().with_file_name("test-data").join(name);
        // It fails if there is nothing to remove.
        let _ = fs::remove_dir_all(&dir);
        fs::create_dir_all(&dir).unwrap();
        let tar = Command::new("tar").arg("-xf").arg(archive).arg("-C").arg(&dir).status();
        assert!(tar.unwrap().success(), "cannot unpack {name}; tar needs xz");
        dir
    };
    DONE.lock().unwrap().entry(name.to_owned()).or_insert_with(unpack).clone()
}

/// What the `-e` lists select on a machine that publishes no PMU.
pub fn select(lists: &[String]) -> anyhow::Result<Selection> {
    let resolver = Resolver::default();
    resolver.select(&Request { events: lists, metrics: &[], presets: &[], progress: None })
}

/// Compares with the crate's `golden/NAME`, which `UPDATE_GOLDEN=1` rewrites.
pub fn assert_golden(name: &str, actual: &str) {
    let path = Path::new("golden").join(name);
    if env::var_os("UPDATE_GOLDEN").is_some() {
        fs::write(&path, actual).unwrap();
    }
    assert_eq!(fs::read_to_string(path).unwrap(), actual, "golden/{name} differs");
}
