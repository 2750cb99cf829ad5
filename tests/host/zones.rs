//! Time zones, in a root that has only the binary and a saved file, as our image does.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use cgmeter_tests::agent::output;
use cgmeter_tests::binary;

const SAVED: &[u8] = include_bytes!("../../userspace/released/version-1.cgmeter");

pub fn they_need_no_zone_files_and_a_misspelt_one_is_not_taken_for_utc() -> Result<()> {
    let root = tempfile::tempdir()?;
    fs::copy(binary("cgmeter"), root.path().join("cgmeter"))?;
    fs::write(root.path().join("saved"), SAVED)?;
    for mount_point in ["proc", "sys"] {
        fs::create_dir(root.path().join(mount_point))?;
    }
    let why = |zone: &str, flags: &[&str]| {
        let mut command = Command::new("chroot");
        command.arg(root.path()).args(["/cgmeter", "why", "--from", "/saved"]).args(flags);
        output(command.env("TZ", zone).env_remove("TZDIR"))
    };

    // The file has nothing from that day, so the error shows how the time was read.
    let noon_in_lisbon = ["--until", "2020-07-01 12:00 Europe/Lisbon"];
    why("Asia/Tokyo", &noon_in_lisbon)?.refused(1, &["2020-07-01 20:00:00 JST"])?;
    let local_noon = ["--until", "2020-07-01 12:00"];
    why("Asia/Tokio", &local_noon)?.refused(2, &["TZ", "`Asia/Tokio`"])?;
    why("UTC+9", &local_noon)?.refused(2, &["TZ", "-09:00"])?;
    let shown = why("Asia/Tokio", &[])?.succeeded()?;
    shown.said_once(&["`Asia/Tokio`", "shown in UTC"])?;
    ensure!(shown.stdout.contains(" UTC"), "{}", shown.stdout);

    // The system's own file wins, and the zones that it lacks still work.
    let folder = root.path().join("usr/share/zoneinfo/Asia");
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("Tokyo"), zone_file_of_utc(*b"OWN"))?;
    why("Asia/Tokyo", &noon_in_lisbon)?.refused(1, &["2020-07-01 11:00:00 OWN"])?;
    why("Asia/Seoul", &noon_in_lisbon)?.refused(1, &["2020-07-01 20:00:00 KST"])
}

/// A zone file of version 1, as in RFC 8536, with no transitions and no offset.
fn zone_file_of_utc(abbreviation: [u8; 3]) -> Vec<u8> {
    // Of its six counts, the last two are those of the offsets and of the abbreviations' bytes.
    let counts = [0, 0, 0, 0, 1, 4].map(u32::to_be_bytes).concat();
    [&b"TZif"[..], &[0; 16], &counts, &[0; 6], &abbreviation, &[0]].concat()
}
