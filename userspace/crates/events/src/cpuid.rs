//! perf's ids for CPU models, such as `GenuineIntel-6-55-4` or Arm's `0x00000000410fd0c0`.

use regex::RegexBuilder;

use super::syntax::number;

/// The variant and revision fields of Arm's MIDR.
const REVISION: u64 = 0x00f0_000f;

/// Whether `id` is one of the CPUs that `pattern` describes, as in `mapfile.csv`.
pub fn matches(pattern: &str, id: &str) -> Result<bool, regex::Error> {
    if let (Some(wanted), Some(midr)) = (midr(pattern), midr(id)) {
        let is_same_part = wanted & !REVISION == midr & !REVISION;
        let is_recent_enough = midr & REVISION >= wanted & REVISION;
        return Ok(is_same_part && is_recent_enough);
    }
    if whole_match(pattern, id)? {
        return Ok(true);
    }
    // An x86 id is `vendor-family-model-stepping`, and most patterns leave out the stepping.
    let has_stepping = id.matches('-').count() == 3;
    match id.rsplit_once('-') {
        Some((model, _)) if has_stepping => whole_match(pattern, model),
        _ => Ok(false),
    }
}

/// Whether the regular expression matches all of `text`, in any letter case.
pub fn whole_match(pattern: &str, text: &str) -> Result<bool, regex::Error> {
    let mut regex = RegexBuilder::new(&format!("^(?:{pattern})$"));
    Ok(regex.case_insensitive(true).build()?.is_match(text))
}

/// An x86 CPU's vendor, family and model.
pub fn x86(id: &str) -> Option<(&str, u32, u32)> {
    let mut parts = id.split('-');
    let vendor = parts.next()?;
    let family = parts.next()?.parse().ok()?;
    Some((vendor, family, u32::from_str_radix(parts.next()?, 16).ok()?))
}

/// An Arm CPU's implementer and part number.
pub fn arm(id: &str) -> Option<(u64, u64)> {
    midr(id).map(|midr| (midr >> 24, midr >> 4 & 0xfff))
}

/// Whether it is a POWER CPU's version number.
pub fn is_power(id: &str) -> bool {
    id.starts_with("0x") && number(id).is_some_and(|version| version >> 24 == 0)
}

/// A MIDR always has an implementer, where POWER's version numbers start with zeros.
fn midr(id: &str) -> Option<u64> {
    number(id).filter(|midr| midr >> 24 != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_architecture_s_ids_match_by_its_own_rule() {
        for (pattern, id, expected) in [
            ("GenuineIntel-6-(4E|5E)", "GenuineIntel-6-5e-3", true),
            ("GenuineIntel-6-55-[01234]", "GenuineIntel-6-55-7", false),
            ("GenuineIntel-6-5", "GenuineIntel-6-55-4", false),
            ("0x00000000410fd490", "0x00000000411fd492", true),
            ("0x410fd493", "0x00000000410fd492", false),
            ("0x00000000410fd490", "0x00000000410fd4f0", false),
            ("0x004e[[:xdigit:]]{4}", "0x004e1202", true),
            (r"^IBM.296[45].*[13]\.[1-5].[[:xdigit:]]+$", "IBM,2964,400,N96,1.4,002f", true),
        ] {
            assert_eq!(matches(pattern, id), Ok(expected), "{pattern} and {id}");
        }
    }
}
