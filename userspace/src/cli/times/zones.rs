//! The zone that follows a written time: an offset, a name, or an abbreviation that has one meaning.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use jiff::tz::{Offset, TimeZone, TimeZoneDatabase};
use jiff::{SignedDuration, Timestamp};

use super::LocalZone;
use crate::view::times::{self, is_name_of_utc, named_zone};

/// No zone is further from UTC.
const MOST_OFFSET_S: i32 = 14 * 3600;

/// One day in each quarter of the last year finds both standard time and summer time.
const SEASONS_DAYS_AGO: [i64; 4] = [0, 91, 182, 273];

pub fn parse(text: &str, local: LocalZone, now: Timestamp) -> Result<TimeZone> {
    let unknown = || format!("`{text}` is not a zone such as `UTC`, `+01:00` or `Europe/Paris`");
    if text.is_empty() {
        return local();
    }
    if is_name_of_utc(text) {
        return Ok(TimeZone::UTC);
    }
    if text.starts_with(['+', '-']) {
        return offset(text).map(TimeZone::fixed).with_context(unknown);
    }
    if text.contains('/') {
        return named_zone(text).with_context(unknown);
    }
    // The local zone's own meaning wins, so that any time that we print can be typed back.
    let mut meanings: BTreeSet<_> = offsets_called(text, local().into_iter(), now);
    if meanings.is_empty() {
        let names = TimeZoneDatabase::bundled();
        let zones = names.available().filter_map(|name| named_zone(name.as_str()));
        meanings = offsets_called(text, zones, now);
    }
    let Some(&meaning) = meanings.first() else { bail!(unknown()) };
    let listed: Vec<_> = meanings.into_iter().map(times::offset).collect();
    ensure!(
        listed.len() == 1,
        "`{text}` could be {}; write the offset, or a zone such as `Europe/Paris`",
        listed.join(" or ")
    );
    Ok(TimeZone::fixed(meaning))
}

/// Go prints the zone's abbreviation after the offset, as in `+0100 CET`, or `-0300 -03` if it has none.
fn offset(text: &str) -> Option<Offset> {
    let is_abbreviation = |word: &str| word.bytes().all(|byte| byte.is_ascii_alphabetic());
    let offset = match text.split_once(' ') {
        Some((first, second)) if is_abbreviation(second) || offset(first) == offset(second) => {
            first
        }
        Some(_) => return None,
        None => text,
    };
    let epoch: Timestamp = format!("1970-01-01T00:00{offset}").parse().ok()?;
    let seconds = i32::try_from(-epoch.as_second()).ok()?;
    Offset::from_seconds(seconds).ok().filter(|_| seconds.abs() <= MOST_OFFSET_S)
}

/// The offsets for which any of `zones` has used `abbreviation` in the last year.
fn offsets_called(
    abbreviation: &str,
    zones: impl Iterator<Item = TimeZone>,
    now: Timestamp,
) -> BTreeSet<Offset> {
    let mut offsets = BTreeSet::new();
    for zone in zones {
        for days in SEASONS_DAYS_AGO {
            let season = zone.to_offset_info(now - SignedDuration::from_hours(24 * days));
            if season.abbreviation().eq_ignore_ascii_case(abbreviation) {
                offsets.insert(season.offset());
            }
        }
    }
    offsets
}
