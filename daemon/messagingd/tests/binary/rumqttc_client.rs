use crate::start;
use messaging_testkit::patiently;

#[tokio::test]
async fn rumqttc_exchanges_messages_in_mqtt_3_and_5() {
    use rumqttc::v5::mqttbytes::{QoS as QoS5, v5::Packet};
    use rumqttc::{AsyncClient, Event, Incoming, MqttOptions, QoS, v5};
    let daemon = start("").await;
    let port = daemon.address("mqtt").port();

    let mut options = v5::MqttOptions::new("new", "127.0.0.1", port);
    options.set_credentials("admin", &daemon.admin_token);
    let (new, mut new_events) = v5::AsyncClient::new(options, 10);
    new.subscribe("up/#", QoS5::ExactlyOnce).await.unwrap();
    while !matches!(patiently("SUBACK", new_events.poll()).await.unwrap(), v5::Event::Incoming(Packet::SubAck(_))) {}
    tokio::spawn(async move {
        while let Ok(event) = new_events.poll().await {
            if let v5::Event::Incoming(Packet::Publish(message)) = event {
                new.publish("down", message.qos, false, message.payload).await.unwrap();
            }
        }
    });

    let mut options = MqttOptions::new("old", "127.0.0.1", port);
    options.set_credentials("admin", &daemon.admin_token).set_clean_session(false);
    let (old, mut old_events) = AsyncClient::new(options, 10);
    old.subscribe("down", QoS::ExactlyOnce).await.unwrap();
    for qos in [QoS::AtMostOnce, QoS::AtLeastOnce, QoS::ExactlyOnce] {
        old.publish("up/x", qos, false, [qos as u8]).await.unwrap();
        let echo = loop {
            if let Event::Incoming(Incoming::Publish(echo)) = patiently("the echo", old_events.poll()).await.unwrap() {
                break echo;
            }
        };
        assert_eq!((echo.qos, &echo.payload[..]), (qos, &[qos as u8][..]));
    }
}
