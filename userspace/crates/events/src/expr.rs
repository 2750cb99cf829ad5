//! Parses perf's language for metrics into a tree. What the names mean is decided in `expand`.

use anyhow::{Result, anyhow, bail, ensure};
use cgmeter_model::Op;

/// The deepest nesting, counting the metrics that a formula refers to.
pub const MAX_DEPTH: usize = 200;

/// An error quotes this much of the text that follows the mistake.
const QUOTED_CHARS: usize = 20;

#[derive(Clone, Debug, PartialEq)]
pub enum Expr {
    Number(f64),
    /// A metric, or an event as `-e` would spell it.
    Name(String),
    /// `#name`
    Constant(String),
    /// A function of a name.
    Query(Query, String),
    /// Applied from left to right. It is flat, so that a long sum is not a deep tree.
    Chain(Box<Expr>, Vec<(Op, Expr)>),
    /// The condition, the value if it holds, and the value if it does not.
    If(Box<[Expr; 3]>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    HasEvent,
    SourceCount,
    IsCpu,
}

/// The operators, with their precedence.
const OPERATORS: [(char, Op, u8); 10] = [
    ('|', Op::Or, 0),
    ('^', Op::Xor, 1),
    ('&', Op::And, 2),
    ('<', Op::Less, 3),
    ('>', Op::Greater, 3),
    ('+', Op::Add, 4),
    ('-', Op::Subtract, 4),
    ('*', Op::Multiply, 5),
    ('/', Op::Divide, 5),
    ('%', Op::Remainder, 5),
];

/// Returns the tree and how deeply it nests.
///
/// perf wants `cache\-misses`, but people type `cache-misses`. So a bare hyphen is part of
/// a name where that makes one that `is_name` knows.
pub fn parse(text: &str, is_name: &dyn Fn(&str) -> bool) -> Result<(Expr, usize)> {
    let mut parser = Parser { rest: text, is_name, depth: 0, deepest: 0 };
    let expr = parser.conditional()?;
    ensure!(parser.rest.trim().is_empty(), parser.expected("an operator"));
    Ok((expr, parser.deepest))
}

struct Parser<'a> {
    rest: &'a str,
    is_name: &'a dyn Fn(&str) -> bool,
    depth: usize,
    deepest: usize,
}

impl Parser<'_> {
    fn nested(&mut self, parse: fn(&mut Self) -> Result<Expr>) -> Result<Expr> {
        self.depth += 1;
        self.deepest = self.deepest.max(self.depth);
        ensure!(self.depth <= MAX_DEPTH, "the expression is nested over {MAX_DEPTH} deep");
        let expr = parse(self);
        self.depth -= 1;
        expr
    }

    fn conditional(&mut self) -> Result<Expr> {
        let value = self.binary(0)?;
        if !self.eat_word("if") {
            return Ok(value);
        }
        let condition = self.binary(0)?;
        ensure!(self.eat_word("else"), self.expected("`else`"));
        Ok(Expr::If(Box::new([condition, value, self.nested(Self::conditional)?])))
    }

    /// Parses operators whose precedence is at least `weakest`. Each right operand takes all the
    /// operators that bind more tightly, so those that are left apply from left to right.
    fn binary(&mut self, weakest: u8) -> Result<Expr> {
        let first = self.operand()?;
        let mut rest = Vec::new();
        while let Some(&(_, op, precedence)) =
            OPERATORS.iter().find(|(sign, _, precedence)| *precedence >= weakest && self.eat(*sign))
        {
            rest.push((op, self.binary(precedence + 1)?));
        }
        Ok(if rest.is_empty() { first } else { Expr::Chain(Box::new(first), rest) })
    }

    fn operand(&mut self) -> Result<Expr> {
        if self.eat('-') {
            return Ok(pair(Expr::Number(0.0), Op::Subtract, self.nested(Self::operand)?));
        }
        if self.eat('(') {
            return self.argument(')');
        }
        if self.eat('#') {
            return Ok(Expr::Constant(self.name()?));
        }
        if let Some(number) = self.number() {
            return Ok(Expr::Number(number));
        }
        let name = self.name()?;
        if self.eat('(') { self.call(&name) } else { Ok(Expr::Name(name)) }
    }

    fn call(&mut self, function: &str) -> Result<Expr> {
        let mut of_two = |op| Ok(pair(self.argument(',')?, op, self.argument(')')?));
        let query = match function.to_lowercase().as_str() {
            "min" => return of_two(Op::Min),
            "max" => return of_two(Op::Max),
            "d_ratio" => return of_two(Op::Ratio),
            "has_event" => Query::HasEvent,
            "source_count" | "aggr_nr" => Query::SourceCount,
            "strcmp_cpuid_str" => Query::IsCpu,
            _ => bail!("unknown function `{function}`; there are min, max and d_ratio"),
        };
        let name = self.name()?;
        ensure!(self.eat(')'), self.expected("`)`"));
        Ok(Expr::Query(query, name))
    }

    fn argument(&mut self, end: char) -> Result<Expr> {
        let expr = self.nested(Self::conditional)?;
        ensure!(self.eat(end), self.expected(&format!("`{end}`")));
        Ok(expr)
    }

    /// A name can start with a digit too, so a number must end where a name would.
    fn number(&mut self) -> Option<f64> {
        if self.eat_word("NaN") {
            return Some(f64::NAN);
        }
        if !self.rest.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
            return None;
        }
        let mut end = word_len(self.rest);
        if self.rest[..end].ends_with(['e', 'E']) && self.rest[end..].starts_with(['-', '+']) {
            end += 1 + word_len(&self.rest[end + 1..]);
        }
        let number = self.rest[..end].parse().ok()?;
        self.rest = &self.rest[end..];
        Some(number)
    }

    fn name(&mut self) -> Result<String> {
        /// More than any event's name has.
        const MOST_HYPHENS: usize = 8;
        self.rest = self.rest.trim_start();
        let first_end = word_len(self.rest);
        let first_word = &self.rest[..first_end];
        let is_keyword = ["if", "else"].iter().any(|word| word.eq_ignore_ascii_case(first_word));
        ensure!(first_end != 0 && !is_keyword, self.expected("a name or a number"));

        // The name could end after any of the words that hyphens join.
        let mut ends = vec![first_end];
        while let Some(&end) = ends.last()
            && let Some(next_len @ 1..) = self.rest[end..].strip_prefix('-').map(word_len)
            && ends.len() <= MOST_HYPHENS
        {
            ends.push(end + 1 + next_len);
        }
        let is_known =
            |&end: &usize| ends.len() == 1 || (self.is_name)(&unescape(&self.rest[..end]));
        let no_word_follows = |&end: &usize| {
            let after_hyphen = self.rest[end..].strip_prefix('-');
            !after_hyphen.is_some_and(|after| after.starts_with(char::is_alphabetic))
        };
        let longest_known = ends.iter().copied().rfind(is_known);
        // If no part is known, all that reads as words is most likely one misspelt name.
        let all_words = ends.iter().copied().find(no_word_follows);
        let (name, rest) = self.rest.split_at(longest_known.or(all_words).unwrap_or(first_end));
        self.rest = rest;
        Ok(unescape(name))
    }

    /// Consumes `sign` if it comes next, and returns whether it did.
    fn eat(&mut self, sign: char) -> bool {
        self.rest = self.rest.trim_start();
        let Some(rest) = self.rest.strip_prefix(sign) else { return false };
        self.rest = rest;
        true
    }

    /// Consumes `word` if it comes next, in any letter case, and returns whether it did.
    fn eat_word(&mut self, word: &str) -> bool {
        self.rest = self.rest.trim_start();
        let (next, rest) = self.rest.split_at(word_len(self.rest));
        let is_next = next.eq_ignore_ascii_case(word);
        if is_next {
            self.rest = rest;
        }
        is_next
    }

    fn expected(&self, what: &str) -> anyhow::Error {
        match self.rest.trim().chars().take(QUOTED_CHARS).collect::<String>().as_str() {
            "" => anyhow!("expected {what} at the end"),
            next => anyhow!("expected {what} before `{next}`"),
        }
    }
}

fn pair(left: Expr, op: Op, right: Expr) -> Expr {
    Expr::Chain(Box::new(left), vec![(op, right)])
}

/// The length of the name that `text` starts with. Between two `@`, which stand for
/// slashes, anything goes.
fn word_len(text: &str) -> usize {
    let mut chars = text.char_indices();
    let mut between_ats = false;
    let mut after_colon = false;
    while let Some((at, c)) = chars.next() {
        match c {
            '\\' => {
                // The escaped character is part of the name, whatever it is.
                chars.next();
            }
            '@' => between_ats = !between_ats,
            ':' => after_colon = true,
            '=' if after_colon => {}
            _ if between_ats || c.is_alphanumeric() || "_.?".contains(c) => {}
            _ => return at,
        }
    }
    text.len()
}

fn unescape(name: &str) -> String {
    name.replace('\\', "").replace('@', "/")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn names(expr: &Expr) -> Vec<&str> {
        match expr {
            Expr::Name(name) => vec![name],
            Expr::Chain(first, rest) => {
                let operands = [&**first].into_iter().chain(rest.iter().map(|(_, expr)| expr));
                operands.flat_map(names).collect()
            }
            Expr::If(parts) => parts.iter().flat_map(names).collect(),
            _ => Vec::new(),
        }
    }

    fn check_names(text: &str, expected: &[&str]) {
        let is_name =
            |name: &str| ["a", "b", "cache-misses", "L1-dcache", "L1-dcache-loads"].contains(&name);
        assert_eq!(names(&parse(text, &is_name).unwrap().0), expected);
    }

    fn error(text: &str) -> String {
        parse(text, &|_| false).unwrap_err().to_string()
    }

    #[test]
    fn names_lose_their_escapes() {
        check_names(r"cpu@A.B\,cmask\=1@k/topdown\-x", &["cpu/A.B,cmask=1/k", "topdown-x"]);
        check_names(
            "msr@tsc,cpu=big@ + c:cmask=0x4 * 1e-3 - 2.",
            &["msr/tsc,cpu=big/", "c:cmask=0x4"],
        );
        check_names("4k_alias if iffy else 1", &["iffy", "4k_alias"]);
    }

    #[test]
    fn a_hyphen_is_a_minus_unless_it_makes_a_name() {
        check_names("a-b-1", &["a", "b"]);
        check_names("L1-dcache-loads-cache-misses", &["L1-dcache-loads", "cache-misses"]);
        check_names("cache-mises-1", &["cache-mises"]);
    }

    #[test]
    fn mistakes_are_placed() {
        assert_eq!(error("a +"), "expected a name or a number at the end");
        assert_eq!(error("a b"), "expected an operator before `b`");
        assert_eq!(error("a if b"), "expected `else` at the end");
        assert_eq!(error("max(a; b)"), "expected `,` before `; b)`");
        assert!(error("sqrt(a)").starts_with("unknown function `sqrt`"));
    }

    #[test]
    fn nesting_is_limited_and_length_is_not() {
        let nested = |depth| format!("{}1{}", "(".repeat(depth), ")".repeat(depth));
        assert_eq!(parse(&nested(MAX_DEPTH), &|_| false).unwrap().1, MAX_DEPTH);
        let deep = ["(", "-", "max(1,", "1 if 1 else "].map(|step| step.repeat(100_000));
        for text in deep.iter().chain([&nested(MAX_DEPTH + 1)]) {
            assert_eq!(error(text), "the expression is nested over 200 deep");
        }
        assert_eq!(parse(&["a"; 20_000].join(" + "), &|_| false).unwrap().1, 0);
    }

    proptest! {
        #![proptest_config(cgmeter_testing::seeded())]

        #[test]
        fn whatever_parses_means_the_same_in_brackets(
            text in r"( ?(a|é|1|1e|\.|if|else|max\(|[-+*/(),@#:=<\\])){0,9} b",
        ) {
            if let Ok((expr, depth)) = parse(&text, &|_| false) {
                // An unclosed `@` would take the bracket into its name.
                prop_assume!(!text.contains('@'));
                prop_assert_eq!(parse(&format!("({text})"), &|_| false).unwrap(), (expr, depth + 1));
            }
        }
    }
}
