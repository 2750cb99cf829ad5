//! s390-tools' counter files. A record is `Counter: N  Name:NAME`, its descriptions, and
//! a line with only a dot.

use super::ParseError;
use super::entry::CatalogEntry;
use crate::syntax;

/// The numbers from here up select the sampling facility's modes.
const FIRST_SAMPLING_MODE: u64 = 0xb0000;

pub fn parse(text: &str) -> Result<Vec<CatalogEntry>, ParseError> {
    let mut entries = Vec::new();
    // The record whose closing dot has not come yet.
    let mut open: Option<CatalogEntry> = None;
    let mut last_line = 1;
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        last_line = number;
        let fault = |message: &str| Err((number, message.to_owned()));
        match (&mut open, after(line, "Counter:")) {
            _ if line.is_empty() || line.starts_with('#') => {}
            (None, Some(rest)) => open = Some(heading(rest).map_err(|message| (number, message))?),
            (None, None) if line.starts_with("SHORT ") || line == "EVENTSET" => {
                return fault("cgmeter does not read this dialect, a performance group of LIKWID");
            }
            (None, None) => return fault("expected `Counter: NUMBER Name:NAME`, or perf's JSON"),
            (Some(_), Some(_)) => return fault("the record above has no closing `.`"),
            (Some(_), None) if line == "." => entries.extend(open.take()),
            (Some(entry), None) => describe(entry, line),
        }
    }
    match (open, entries.is_empty()) {
        (Some(_), _) => Err((last_line, "the last record has no closing `.`".to_owned())),
        (None, true) => Err((last_line, "there is no `Counter:` record".to_owned())),
        (None, false) => Ok(entries),
    }
}

/// Starts a record from the text that follows `Counter:`.
fn heading(text: &str) -> Result<CatalogEntry, String> {
    let (counter, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    let number =
        syntax::number(counter).ok_or_else(|| format!("`{counter}` is not a counter's number"))?;
    let name = after(rest.trim(), "Name:");
    let name = name.filter(|name| !name.is_empty() && !name.contains(char::is_whitespace));
    let mut entry = CatalogEntry::default();
    entry.event_name = Some(name.ok_or("expected `Name:NAME` after the number")?.to_owned());
    entry.pmu = Some(if number < FIRST_SAMPLING_MODE { "cpum_cf" } else { "cpum_sf" }.to_owned());
    entry.numbers.insert("configcode", number);
    Ok(entry)
}

/// Adds a line of a record's short or long description.
fn describe(entry: &mut CatalogEntry, line: &str) {
    if let Some(brief) = after(line, "Short-Description:") {
        entry.brief = if brief.is_empty() { None } else { Some(brief.to_owned()) };
    } else {
        let long = entry.long.get_or_insert_default();
        if !long.is_empty() {
            long.push(' ');
        }
        long.push_str(after(line, "Description:").unwrap_or(line));
    }
}

/// The rest of `line`, if it starts with `keyword` in any letter case.
fn after<'a>(line: &'a str, keyword: &str) -> Option<&'a str> {
    let (start, rest) = line.split_at_checked(keyword.len())?;
    start.eq_ignore_ascii_case(keyword).then(|| rest.trim())
}
