//! Escapes text that others chose, such as a cgroup's name, so that it cannot control a terminal or
//! a spreadsheet.

use std::borrow::Cow;

/// Whether `c` would move a cursor, break a line or change the reading order.
pub fn is_control(c: char) -> bool {
    let is_direction_mark = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}');
    let is_separator_or_override = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    c.is_control() || is_direction_mark || is_separator_or_override
}

/// Escapes each control, as in `\n` or `\u{1b}`.
pub fn escape_controls(text: &str) -> Cow<'_, str> {
    replace(text, is_control, |c| c.escape_default().to_string())
}

/// Like [`escape_controls`], for text whose line breaks are our own.
pub fn escape_within_lines(text: &str) -> Cow<'_, str> {
    replace(text, is_control_within_line, |c| c.escape_default().to_string())
}

/// Escapes the controls that JSON allows in a string, such as U+009B. They can be nowhere else in
/// `json`, so it parses to the same values.
pub fn escape_json(json: &str) -> Cow<'_, str> {
    replace(json, is_control_within_line, |c| format!("\\u{:04x}", u32::from(c)))
}

/// Escapes controls, as in `\u{1b}`, so that no two texts give the same result: a backslash that
/// could be taken for such an escape becomes `\u{5c}`. Line breaks are left to the caller's format.
pub fn escape_reversibly(text: &str) -> String {
    let text = text.replace(r"\u{", r"\u{5c}u{");
    replace(&text, is_control_within_line, |c| c.escape_unicode().to_string()).into_owned()
}

fn is_control_within_line(c: char) -> bool {
    c != '\n' && is_control(c)
}

fn replace(
    text: &str,
    is_replaced: impl Fn(char) -> bool,
    replacement: impl Fn(char) -> String,
) -> Cow<'_, str> {
    if !text.contains(&is_replaced) {
        return text.into();
    }
    let mut replaced = String::with_capacity(text.len());
    for c in text.chars() {
        if is_replaced(c) {
            replaced += &replacement(c);
        } else {
            replaced.push(c);
        }
    }
    replaced.into()
}

/// Escapes controls, and also keeps a spreadsheet from taking the text for a formula.
pub fn escape_cell(text: &str) -> String {
    let looks_like_formula = text.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{}", if looks_like_formula { "'" } else { "" }, escape_controls(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_acts_is_escaped() {
        assert_eq!(escape_controls(r#"é "a\x2db""#), r#"é "a\x2db""#);
        assert_eq!(escape_controls("\x1b[2J\n\u{9b}\u{202e}"), r"\u{1b}[2J\n\u{9b}\u{202e}");
        assert_eq!([" =1+1", "a=1"].map(escape_cell), ["' =1+1", "a=1"]);
    }

    #[test]
    fn no_two_texts_have_the_same_reversible_escape() {
        let pieces = ["\\", "u{", "1b}", "5c}", "\x1b"];
        let mut texts = vec![String::new()];
        let mut originals = std::collections::HashMap::new();
        for _ in 0..6 {
            texts =
                texts.iter().flat_map(|text| pieces.map(|piece| text.clone() + piece)).collect();
            for text in &texts {
                assert_eq!(originals.insert(escape_reversibly(text), text.clone()), None, "{text}");
            }
        }
    }
}
