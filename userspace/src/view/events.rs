//! An event's count in its own unit, as the table, JSON and CSV show it.

use cgmeter_model::text::escape_controls;
use cgmeter_model::{EventInfo, Row, Schema, Usage};
use serde_json::{Value, json};

use super::figures::count;

/// The events that this row can have, by name.
pub fn to_json(schema: &Schema, Row { workload, usage, .. }: &Row) -> Value {
    let events = schema.events.iter().enumerate().filter(|(_, it)| it.scope == workload.scope());
    let entry = |(index, event): (usize, &EventInfo)| {
        let fields = counted(event, usage, index).map(|(count, coverage)| {
            let mut fields = json!({ "count": count, "coverage": coverage });
            if !event.unit.is_empty() {
                fields["unit"] = json!(event.unit);
            }
            if let Some(level) = event.cache_level {
                fields["level"] = json!(level);
            }
            fields
        });
        (event.name.clone(), fields)
    };
    events.map(entry).collect()
}

/// An event's amount, which stays a whole number unless it is scaled, and its coverage.
pub fn counted(event: &EventInfo, usage: &Usage, index: usize) -> Option<(Value, f64)> {
    let totals = usage.event(index)?;
    let count =
        if event.scale == 1.0 { json!(totals.count) } else { json!(event.amount(totals.count)) };
    Some((count, usage.coverage(totals)))
}

/// Short enough for a table.
pub fn brief_amount(event: &EventInfo, raw_count: u64) -> String {
    let amount = event.amount(raw_count);
    let is_small_fraction = amount < 1000.0 && amount.fract() != 0.0;
    let number = if is_small_fraction { format!("{amount:.2}") } else { count(amount as u64) };
    format!("{number} {}", escape_controls(&event.unit)).trim_end().to_owned()
}
