//! Escapes text that others chose, such as a cgroup's name, so that it cannot control a terminal or
//! a spreadsheet.

use std::borrow::Cow;

/// Escapes what would move a cursor, break a line or reverse the reading order.
pub fn escape_controls(text: &str) -> Cow<'_, str> {
    let is_control =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_control) {
        return text.into();
    }
    let escape =
        |c: char| if is_control(c) { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(escape).collect()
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
}
