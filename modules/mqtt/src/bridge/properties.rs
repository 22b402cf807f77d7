//! A message's properties between the bus and rumqttc, with the mark of a bridge.

use messaging_core::Refusal;
use messaging_core::bus::Message;
use messaging_core::bus::properties::{self, Property};
use messaging_core::clock;
use rumqttc::v5::mqttbytes::v5::PublishProperties;

const MARK: &str = "bridge";

pub fn has_mark(block: &[u8], mark: &str) -> bool {
    properties::decode(block).any(|property| property == Property::User(MARK, mark))
}

pub fn outbound(message: &Message<'_>, mark: &str) -> PublishProperties {
    let message_expiry_interval =
        message.expires_at.map(|time| clock::until(time).as_secs().clamp(1, u32::MAX.into()) as u32);
    let mut all = PublishProperties { message_expiry_interval, ..PublishProperties::default() };
    for property in properties::decode(message.properties).chain([Property::User(MARK, mark)]) {
        match property {
            Property::PayloadIsText(is_text) => all.payload_format_indicator = Some(is_text.into()),
            Property::ContentType(name) => all.content_type = Some(name.into()),
            Property::ResponseTopic(topic) => all.response_topic = Some(topic.into()),
            Property::CorrelationData(data) => all.correlation_data = Some(data.to_vec().into()),
            Property::User(name, value) => all.user_properties.push((name.into(), value.into())),
        }
    }
    all
}

/// `None` if it has crossed this bridge before.
pub fn inbound(all: &PublishProperties, mark: &str) -> Result<Option<Vec<u8>>, Refusal> {
    let single = [
        all.payload_format_indicator.map(|format| Property::PayloadIsText(format == 1)),
        all.content_type.as_deref().map(Property::ContentType),
        all.response_topic.as_deref().map(Property::ResponseTopic),
        all.correlation_data.as_deref().map(Property::CorrelationData),
    ];
    let (users, mut block) = (all.user_properties.iter().map(|(name, value)| Property::User(name, value)), Vec::new());
    single.into_iter().flatten().chain(users).try_for_each(|property| property.encode(&mut block))?;
    if has_mark(&block, mark) {
        return Ok(None);
    }
    Property::User(MARK, mark).encode(&mut block).map(|()| Some(block))
}
