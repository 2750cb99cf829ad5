//! The attributes that say whose figures these are.

use cgmeter_model::{Attribute, AttributeValue, CgroupPath, Workload};
use opentelemetry::{Array, KeyValue, Value};
use uuid::{Uuid, uuid};

/// The namespace of our version 5 UUIDs. Changing it would rename every series.
const NAMESPACE: Uuid = uuid!("5b0f3c0e-6d0a-4c53-9a52-7c1de0a3b8f1");

/// What all of this agent's resources share.
pub struct Node {
    pub name: String,
    attributes: Vec<KeyValue>,
}

impl Node {
    /// `extra` is the user's, and overrides the defaults.
    pub fn new(name: String, cpu_model: Option<String>, extra: Vec<KeyValue>) -> Self {
        let mut attributes = vec![KeyValue::new("service.name", "cgmeter")];
        attributes.extend(cpu_model.map(|model| KeyValue::new("host.cpu.model.name", model)));
        overlay(&mut attributes, extra);
        overlay(&mut attributes, [KeyValue::new("host.name", name.clone())]);
        Self { name, attributes }
    }

    pub fn workload(&self, workload: &Workload) -> Vec<KeyValue> {
        let path = workload.path();
        let identity = path.map_or(workload.name.as_bytes(), CgroupPath::as_bytes);
        // The series of its old name end only after those of the new one have begun.
        let name =
            if workload.renames == 0 { String::new() } else { format!("\0{}", workload.name) };
        let mut attributes = self.identified(&[identity, name.as_bytes()].concat());
        let in_pod = ["cgmeter.pod.qos", "k8s.pod.name"].map(|key| workload.attribute(key));
        let in_pod = in_pod.iter().any(Option::is_some);
        let own = [
            path.map(|path| KeyValue::new("cgmeter.cgroup.path", path.to_string())),
            in_pod.then(|| KeyValue::new("k8s.node.name", self.name.clone())),
            Some(KeyValue::new("cgmeter.workload.kind", workload.kind.clone())),
            Some(KeyValue::new("cgmeter.workload.name", workload.name.clone())),
        ];
        overlay(
            &mut attributes,
            own.into_iter().flatten().chain(workload.attributes.iter().map(key_value)),
        );
        attributes
    }

    pub fn agent(&self) -> Vec<KeyValue> {
        let mut attributes = self.identified(b"agent");
        overlay(&mut attributes, [KeyValue::new("service.version", env!("CARGO_PKG_VERSION"))]);
        attributes
    }

    /// Prometheus tells resources apart by `service.instance.id` alone, so each has its
    /// own. Only a path starts with a slash, and neither part can hold a NUL.
    fn identified(&self, identity: &[u8]) -> Vec<KeyValue> {
        let id = Uuid::new_v5(&NAMESPACE, &[self.name.as_bytes(), b"\0", identity].concat());
        let mut attributes = self.attributes.clone();
        overlay(&mut attributes, [KeyValue::new("service.instance.id", id.to_string())]);
        attributes
    }
}

fn key_value((key, value): &Attribute) -> KeyValue {
    let value = match value.clone() {
        AttributeValue::Text(text) => text.into(),
        AttributeValue::List(items) => {
            Value::Array(Array::String(items.into_iter().map(Into::into).collect()))
        }
    };
    KeyValue::new(key.clone(), value)
}

fn overlay(attributes: &mut Vec<KeyValue>, winners: impl IntoIterator<Item = KeyValue>) {
    for winner in winners {
        attributes.retain(|attribute| attribute.key != winner.key);
        attributes.push(winner);
    }
}

#[cfg(test)]
mod tests {
    use cgmeter_model::Key;

    use super::*;

    fn value(attributes: &[KeyValue], key: &str) -> String {
        let matching: Vec<_> = attributes.iter().filter(|pair| pair.key.as_str() == key).collect();
        assert_eq!(matching.len(), 1, "{key}");
        matching[0].value.to_string()
    }

    #[test]
    fn users_add_attributes_but_cannot_replace_an_identity() {
        let keys = ["service.name", "zone", "service.instance.id", "cgmeter.cgroup.path"];
        let node = Node::new("n1".into(), None, keys.map(|key| KeyValue::new(key, "mine")).into());
        let attributes = node.workload(&Workload::new(Key::Cgroup("/web".into())));
        // The id is what Python's `uuid5(NAMESPACE, "n1\0/web")` gives.
        let expected = ["mine", "mine", "9f7d6756-ee26-51e2-8e3d-1b7fe122806c", "/web"];
        assert_eq!(keys.map(|key| value(&attributes, key)), expected);
    }
}
