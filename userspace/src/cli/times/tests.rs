use std::ffi::OsString;

use super::*;

/// 09:00 in Paris, on a Friday.
const CHRISTMAS: &str = "2026-12-25T08:00Z";

fn unix_ns_of(time: &str) -> u64 {
    time.parse::<Timestamp>().unwrap().as_nanosecond() as u64
}

fn in_paris(text: &str, now: &str) -> Result<TimeArg> {
    let paris = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3")?;
    parse(text, &|| Ok(paris.clone()), now.parse()?)
}

/// The time in UTC, or the error.
fn shown(unix_ns: Result<u64>) -> String {
    match unix_ns {
        Ok(unix_ns) => Timestamp::from_nanosecond(unix_ns.into()).unwrap().to_string(),
        Err(err) => format!("{err:#}"),
    }
}

/// Expects each text to give a time, or an error, that contains the words beside it.
fn check<'a>(now: &str, cases: impl IntoIterator<Item = (&'a str, &'a str)>) {
    let now_unix_ns = unix_ns_of(now);
    let mut wrong = Vec::new();
    for (text, expected) in cases {
        let found =
            shown(in_paris(text, now).and_then(|time| time.resolve(now_unix_ns, now_unix_ns)));
        if !found.contains(expected) || found.starts_with('`') && expected.ends_with('Z') {
            wrong.push(format!("{text}: {found}"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn every_way_to_write_a_time_gives_the_same() {
    let texts = [
        "6h",
        " 6h ago",
        "-6h",
        "now-6h",
        "now - 6 hours",
        "03:00",
        "3:00",
        "03:00:00",
        "3am",
        "03:00:00 AM",
        "today 03:00",
        "03:00 CET",
        "02:00 utc",
        "02:00Z",
        "04:00+02:00",
        "21:00 -0500",
        "21:00 -05:00",
        "9 pm EST",
        "11:00 Asia/Tokyo",
        "2026-12-25 03:00",
        "2026-12-25T03:00:00",
        "2026-12-25 03:00:00 CET",
        "2026-12-25T02:00:00.000Z",
        "2026-12-25T07:30:00+05:30",
        "2026/12/25 03:00:00",
        "December 25, 2026 3:00 AM",
        "1798164000",
        "@1798164000",
        "1798164000000",
        "@1798164000000",
        "1798164000000000",
        "1798164000000000000",
        // date: in three locales, in other zones, and with -R, -Iminutes, -Iseconds, -Ins and --rfc-3339.
        "Fri Dec 25 03:00:00 CET 2026",
        "Fri Dec 25 03:00:00 AM CET 2026",
        "Fri 25 Dec 2026 03:00:00 AM CET",
        "Fri 25 Dec 02:00:00 GMT 2026",
        "Fri Dec 25 11:00:00 JST 2026",
        "Thu Dec 24 23:00:00 -03 2026",
        "Thu, 24 Dec 2026 22:00:00 -0400",
        "2026-12-24T22:00-04:00",
        "2026-12-24T22:00:00-04:00",
        "2026-12-25T02:00:00,000000000+00:00",
        "2026-12-24 22:00:00-04:00",
        // journalctl and systemctl.
        "Dec 25 03:00:00",
        "Dec 25 03:00:00.000000",
        "2026-12-25T03:00:00+0100",
        "1798164000.000000",
        "Fri 2026-12-25 03:00:00 CET",
        "Fri 2026-12-25 03:00:00 CET; 5h 59min ago",
        // Go, and git.
        "2026-12-25 02:00:00 +0000 UTC",
        "2026-12-25 10:00:00 +0800 CST m=+0.000031251",
        "2026-12-25 07:45:00 +0545 +0545",
        "Fri Dec 25 03:00:00 2026 +0100",
    ];
    check(CHRISTMAS, texts.map(|text| (text, "2026-12-25T02:00:00Z")));
}

#[test]
fn what_is_left_out_is_taken_from_the_most_recent_past() {
    let cases = [
        ("now", "2026-12-25T08:00:00Z"),
        ("23:00", "2026-12-24T22:00:00Z"),
        ("02:00:05 PM", "2026-12-24T13:00:05Z"),
        ("12am", "2026-12-24T23:00:00Z"),
        ("12:30pm", "2026-12-24T11:30:00Z"),
        ("yesterday 03:00", "2026-12-24T02:00:00Z"),
        ("yesterday", "2026-12-23T23:00:00Z"),
        ("2026-07-01", "2026-06-30T22:00:00Z"),
        ("2026-07-01 UTC", "2026-07-01T00:00:00Z"),
        ("Jan  2 23:59:01.25", "2026-01-02T22:59:01.25Z"),
        ("Dec 31 23:59:01", "2025-12-31T22:59:01Z"),
        ("Feb 29 12:00", "2024-02-29T11:00:00Z"),
    ];
    check(CHRISTMAS, cases);
}

#[test]
fn a_time_that_is_unclear_is_refused_with_the_reason() {
    let cases = [
        ("01:00-02:00", "a period, or a time with an offset"),
        ("2026-12-24 09:00-10:30", "a period, or a time with an offset"),
        ("22:00 - 23:00", "--since and --until"),
        ("01:00:00-02:00:00", "--since and --until"),
        ("2026-12-24 01:00:00 to 02:00:00 CET", "--since and --until"),
        ("5M", "minutes or months"),
        ("now-1h5M", "minutes or months"),
        ("1 30m", "not a"),
        ("03:00 IST", "+05:30"),
        ("03:00 CST", "-06:00"),
        ("03:00 XYZ", "not a zone"),
        ("03:00 Europe/Pariss", "not a zone"),
        ("03:00 UTC+2", "not a zone"),
        ("03:00 -23:00", "not a zone"),
        ("03/04", "the day or the month"),
        ("03.04.2026 03:00", "the day or the month"),
        ("12/25 03:00", "the day or the month"),
        ("Mon Dec 25 03:00:00 CET 2026", "a Friday"),
        ("Mon 03:00", "not a time"),
        ("2026-12-25 03:00 2025", "not a time"),
        ("2026-12-25-03:00", "not a time"),
        ("2026-02-30", "not a time"),
        ("13pm", "not a time"),
        ("25:00", "not a time"),
        ("now+1h", "not a time"),
        ("10", "not a time"),
        ("20261225", "not a time"),
        ("2026122503", "not a time"),
        ("", "not a time"),
        ("1969-01-01", "between 1970"),
    ];
    check(CHRISTMAS, cases);
}

#[test]
fn a_change_of_the_clocks_is_never_guessed_at() {
    let cases = [
        (
            "2026-10-25 02:30",
            "twice, as the clocks went back; add `+02:00` for the first or `+01:00`",
        ),
        ("2026-03-29 02:30", "never came"),
        ("2026-10-25 02:30 CEST", "2026-10-25T00:30:00Z"),
        ("2026-09-06 America/Santiago", "2026-09-06T04:00:00Z"),
    ];
    check(CHRISTMAS, cases);
    // It is 02:15 for the second time, so yesterday's 02:30 is not the most recent.
    check("2026-10-25T01:15Z", [("02:30", "twice")]);
}

#[test]
fn a_flag_takes_a_time_that_starts_with_a_hyphen() {
    use clap::Parser;
    for args in
        ["why --at", "stat --since", "save -o x --until", "top --at", "top --since", "diff --at"]
    {
        let args = format!("cgmeter {args} -10m --from x/y");
        let parsed = crate::cli::Cli::try_parse_from(args.split(' ').map(OsString::from));
        assert!(parsed.is_ok(), "{args}");
    }
}

#[test]
fn the_end_of_a_period_is_the_first_such_time_however_long_the_day() {
    for (since, until, expected) in [
        ("2026-12-24T22:00Z", "01:00", "2026-12-25T00:00:00Z"),
        ("2026-03-28T22:00Z", "23:30", "2026-03-28T22:30:00Z"),
        ("2026-10-24T21:00Z", "22:30", "2026-10-25T21:30:00Z"),
    ] {
        let Ok(TimeArg::OfDay(until)) = in_paris(until, CHRISTMAS) else { panic!("{until}") };
        assert_eq!(shown(until.first_from(unix_ns_of(since))), expected);
    }
}

#[test]
fn the_settings_file_takes_a_time_without_quotes() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "at = 2026-12-25T08:00:00Z").unwrap();
    let args = ["cgmeter", "top", "--config", file.path().to_str().unwrap()].map(OsString::from);
    let command = crate::cli::parse(&args, &|_| None).unwrap().command;
    let crate::cli::Command::Top(top) = command else { panic!("it is not `top`") };
    assert_eq!(top.at.unwrap().resolve(0, 0).unwrap(), unix_ns_of(CHRISTMAS));
}
