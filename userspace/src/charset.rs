//! Whether text for people may go beyond ASCII, and how it is written if not. JSON, CSV and HTML
//! are UTF-8 in any locale.

use std::borrow::Cow;
use std::sync::OnceLock;

static OF_LOCALE: OnceLock<Charset> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Charset {
    Utf8,
    Ascii,
}

impl Charset {
    /// Makes [`Self::current`] follow the locale in the environment.
    pub fn adopt_locale(variable: &dyn Fn(&str) -> Option<String>) {
        OF_LOCALE.get_or_init(|| Self::of_locale(variable));
    }

    pub fn current() -> Self {
        OF_LOCALE.get().copied().unwrap_or(Self::Utf8)
    }

    /// With no locale at all, it is UTF-8. `kubectl exec` and `docker exec` pass none on, and the
    /// terminal at their other end nearly always takes UTF-8.
    fn of_locale(variable: &dyn Fn(&str) -> Option<String>) -> Self {
        let mut locales = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().filter_map(variable);
        match locales.find(|locale| !locale.is_empty()) {
            Some(locale) if !locale.to_lowercase().replace('-', "").contains("utf8") => Self::Ascii,
            _ => Self::Utf8,
        }
    }

    /// For ASCII, this replaces our own symbols and escapes any other character. In Latin-1, the
    /// bytes of a name's UTF-8 could be control characters.
    pub fn fit(self, text: &str) -> Cow<'_, str> {
        if self == Self::Utf8 || text.is_ascii() {
            return text.into();
        }
        let mut ascii = String::with_capacity(text.len());
        for c in text.chars() {
            match (c, ascii_look_alike(c)) {
                // Unlike a cell of `top`, a line has room for a whole arrow.
                ('→', _) => ascii.push_str("->"),
                (_, Some(alike)) => ascii.push(alike),
                (_, None) => ascii.extend(c.escape_unicode()),
            }
        }
        ascii.into()
    }
}

/// The one ASCII character that can stand for `c`, so that columns stay aligned.
pub fn ascii_look_alike(c: char) -> Option<char> {
    Some(match c {
        _ if c.is_ascii() => c,
        'µ' => 'u',
        '×' => 'x',
        '…' => '~',
        '─' | '−' => '-',
        '↑' | '▲' => '^',
        '↓' | '▼' => 'v',
        '←' | '≤' => '<',
        '→' => '>',
        '░' => '.',
        // These are the heights of a sparkline. The last also fills a bar.
        '▁' | '▂' => '_',
        '▃' | '▄' | '▅' => '=',
        '▆' | '▇' | '█' => '#',
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_locale_that_is_set_decides() {
        for (variables, expected) in [
            ("", Charset::Utf8),
            ("LANG=C.utf8", Charset::Utf8),
            ("LANG=C LC_CTYPE=UTF-8 LC_ALL=", Charset::Utf8),
            ("LANG=sr_RS.UTF-8@latin", Charset::Utf8),
            ("LANG=de_DE", Charset::Ascii),
            ("LANG=de_DE.ISO-8859-1", Charset::Ascii),
            ("LANG=en_US.UTF-8 LC_ALL=C", Charset::Ascii),
        ] {
            let variable = |name: &str| {
                let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
                pairs.find(|(key, _)| *key == name).map(|(_, value)| value.to_owned())
            };
            assert_eq!(Charset::of_locale(&variable), expected, "{variables}");
        }
    }

    #[test]
    fn ascii_has_look_alikes_for_symbols_and_escapes_for_names() {
        assert_eq!(Charset::Ascii.fit("Û ██░ 5µs → 9µs"), r"\u{db} ##. 5us -> 9us");
    }
}
