//! Splits a written time into its day, its time of day and its zone. It does not know the present.

use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use jiff::civil::{Date, Time, Weekday};
use jiff::fmt::strtime;
use regex::{Captures, Regex};

/// The parts of a time, in the order in which tools print them. Each may be missing.
const PARTS: &str = r"(?ix) ^
    (?: (?<weekday> (?:mon|tue|wed|thu|fri|sat|sun) [a-z]* ) ,? \s+ )?
    (?: (?<relative> today | yesterday ) \b
      | (?<date> [0-9]{4} [-/] [0-9]{2} [-/] [0-9]{2} )
      | (?<day> [a-z]{3,} \s+ [0-9]{1,2} | [0-9]{1,2} \s+ [a-z]{3,} ) (?: ,? \s+ (?<year> [0-9]{4} ) )?
        (?: ,? \s | $ )
    )?
    (?: \s* (?<separator> T )?
        (?<hour> [0-9]{1,2} )
        (?: : (?<minute> [0-9]{2} ) (?: : (?<second> [0-9]{2} ) (?: [.,] (?<fraction> [0-9]+ ) )? )? )?
        (?: \s* (?<half> [ap]m ) \b )?
    )?
    (?<rest> .*? )
    # systemctl adds how long ago that was, and Go the reading of its monotonic clock.
    (?: ; .* \s ago | \s m= [-+] [0-9.]+ )? $";

/// A date in numbers that does not start with its year.
const DAY_OR_MONTH_FIRST: &str = r"^[0-9]{1,2}(/[0-9]{1,2}|[-.][0-9]{1,2}[-.])";

/// What follows the first time of a period.
const SECOND_TIME: &str =
    r"(?i)^\s*(-\s|to\s|–|\.\.)|^\s*-[0-9]{1,2}(:[0-9]{2}:|(:[0-9]{2})?\s*[ap]m)";

/// Leap years can be this far apart.
const MOST_YEARS_BACK: i16 = 8;

static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
    [PARTS, DAY_OR_MONTH_FIRST, SECOND_TIME]
        .map(|pattern| Regex::new(pattern).expect("the pattern is fixed"))
});

/// It has a day, a time, or both.
pub struct Written {
    pub day: Option<Day>,
    pub time: Option<Time>,
    /// It is empty for the local zone.
    pub zone: String,
}

pub enum Day {
    Today,
    Yesterday,
    OfYear(DayOfYear),
    Date(Date),
}

#[derive(Clone, Copy, Debug)]
pub struct DayOfYear {
    month: i8,
    day: i8,
    weekday: Option<Weekday>,
}

pub fn parse(text: &str) -> Result<Written> {
    let unknown = || format!("`{text}` is not a time such as `10m`, `03:00` or `2026-12-25 03:00`");
    let [parts, day_or_month_first, _] = &*PATTERNS;
    ensure!(
        !day_or_month_first.is_match(text),
        "`{text}` could have the day or the month first; write a date as `2026-12-25` or `Dec 25`"
    );
    let parts = parts.captures(text).with_context(unknown)?;
    let time = match parts.name("hour") {
        Some(_) => Some(time_of_day(&parts).with_context(unknown)?),
        None => None,
    };
    if time.is_some() {
        refuse_a_period(text, &parts)?;
    } else {
        // In `2026-12-25-03:00`, the end could be a time of day or an offset.
        ensure!(!parts["rest"].starts_with('-'), unknown());
    }

    // `date` prints the year after the zone, and git before it.
    let is_year = |word: &&str| word.len() == 4 && word.bytes().all(|byte| byte.is_ascii_digit());
    let (mut years, zone): (Vec<_>, Vec<_>) = parts["rest"].split_whitespace().partition(is_year);
    years.extend(part(&parts, "year"));
    let weekday = match part(&parts, "weekday") {
        Some(name) => Some(weekday(name).with_context(unknown)?),
        None => None,
    };
    let day =
        match (part(&parts, "relative"), part(&parts, "date"), part(&parts, "day"), &years[..]) {
            (Some(word), _, _, []) if weekday.is_none() => {
                Some(if word.eq_ignore_ascii_case("today") { Day::Today } else { Day::Yesterday })
            }
            (_, Some(date), _, []) => {
                let date = date.replace('/', "-").parse().ok().with_context(unknown)?;
                Some(Day::Date(on_weekday(date, weekday)?))
            }
            (_, _, Some(day), []) => {
                let (month, day) = month_and_day(day).with_context(unknown)?;
                Some(Day::OfYear(DayOfYear { month, day, weekday }))
            }
            (_, _, Some(day), [year]) => {
                let (month, day) = month_and_day(day).with_context(unknown)?;
                let date = Date::new(year.parse()?, month, day).ok().with_context(unknown)?;
                Some(Day::Date(on_weekday(date, weekday)?))
            }
            (None, None, None, []) if time.is_some() && weekday.is_none() => None,
            _ => bail!(unknown()),
        };
    Ok(Written { day, time, zone: zone.join(" ") })
}

impl DayOfYear {
    /// Its last date that is not after `latest`.
    pub fn last_until(self, latest: Date) -> Result<Date> {
        let Self { month, day, weekday } = self;
        let years = (latest.year() - MOST_YEARS_BACK..=latest.year()).rev();
        let mut dates = years.filter_map(|year| Date::new(year, month, day).ok());
        let date = dates.find(|date| *date <= latest);
        on_weekday(date.with_context(|| format!("month {month} has no day {day}"))?, weekday)
    }
}

fn part<'a>(parts: &Captures<'a>, name: &str) -> Option<&'a str> {
    parts.name(name).map(|part| part.as_str())
}

/// An hour alone needs `am` or `pm`.
fn time_of_day(parts: &Captures) -> Option<Time> {
    let hour = part(parts, "hour")?;
    let minute = part(parts, "minute").or(part(parts, "half").map(|_| "00"))?;
    let second = part(parts, "second").unwrap_or("00");
    let fraction = part(parts, "fraction").unwrap_or("0");
    let clock = format!("{hour}:{minute}:{second}.{fraction}");
    match part(parts, "half") {
        Some(half) => Time::strptime("%I:%M:%S%.f %p", format!("{clock} {half}")).ok(),
        None => Time::strptime("%H:%M:%S%.f", clock).ok(),
    }
}

fn refuse_a_period(text: &str, parts: &Captures) -> Result<()> {
    let [_, _, second_time] = &*PATTERNS;
    let rest = &parts["rest"];
    ensure!(
        !second_time.is_match(rest),
        "`{text}` is a period; give its ends to --since and --until"
    );
    // A tool that joins an offset to a time also prints the seconds, or a `T`.
    let is_from_a_tool = parts.name("second").is_some() || parts.name("separator").is_some();
    ensure!(
        is_from_a_tool || !rest.starts_with('-'),
        "`{text}` could be a period, or a time with an offset; use --since and --until, or put a \
         space before `{rest}`"
    );
    Ok(())
}

fn month_and_day(text: &str) -> Option<(i8, i8)> {
    let formats = ["%b %d", "%B %d", "%d %b", "%d %B"];
    let parsed = formats.into_iter().find_map(|format| strtime::parse(format, text).ok())?;
    parsed.month().zip(parsed.day())
}

fn weekday(name: &str) -> Option<Weekday> {
    ["%a", "%A"].into_iter().find_map(|format| strtime::parse(format, name).ok()?.weekday())
}

/// Returns `date`, unless the day of the week that came with it says that another was meant.
fn on_weekday(date: Date, weekday: Option<Weekday>) -> Result<Date> {
    if let Some(weekday) = weekday {
        ensure!(date.weekday() == weekday, "{date} is a {:?}, not a {weekday:?}", date.weekday());
    }
    Ok(date)
}
