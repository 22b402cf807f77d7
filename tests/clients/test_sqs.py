import hashlib
import html
import json
import re
from concurrent.futures import ThreadPoolExecutor

import botocore.session
import pytest
from botocore.exceptions import ClientError
from conftest import PATIENCE, eventually

MODEL = botocore.session.get_session().get_service_model("sqs")
# From "Common Errors" in the SQS API reference. The service model leaves them out.
COMMON_ERRORS = {
    "AccessDeniedException",
    "InvalidClientTokenId",
    "InvalidParameterValue",
    "MissingParameter",
}
# What AWS answers to a wrong secret, from "Troubleshoot Signature Version 4 signing" in the IAM guide.
SIGNING_ERRORS = {"SignatureDoesNotMatch"}
COUNTS = [f"ApproximateNumberOfMessages{state}" for state in ("", "NotVisible", "Delayed")]


@pytest.fixture
def daemon(start):
    return start("queue.sqs.listen = '127.0.0.1:0'")


@pytest.fixture
def sqs(daemon):
    return daemon.sqs(*daemon.credentials())


@pytest.fixture
def url(sqs):
    return create(sqs, "jobs")


def create(sqs, name, **attributes):
    return sqs.create_queue(QueueName=name, Attributes=attributes)["QueueUrl"]


def attributes_of(sqs, url):
    return sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]


def counts(sqs, url):
    """How many messages are visible, in flight and delayed."""
    attributes = attributes_of(sqs, url)
    return [int(attributes[name]) for name in COUNTS]


def receive(sqs, url, **options):
    options = {"MaxNumberOfMessages": 10, "MessageSystemAttributeNames": ["All"], **options}
    return sqs.receive_message(QueueUrl=url, **options).get("Messages", [])


def bodies(messages):
    return [message["Body"] for message in messages]


def hide(sqs, url, message, seconds):
    sqs.change_message_visibility(QueueUrl=url, ReceiptHandle=message["ReceiptHandle"], VisibilityTimeout=seconds)


def refusal(call, **request):
    """The name of the error that a call ends in, which must be one that SQS has for that action."""
    with pytest.raises(ClientError) as caught:
        call(**request)
    error = caught.value.response["Error"]
    name = error["QueryErrorCode"]
    assert error["Message"]
    if name in {shape.name for shape in MODEL.operation_model(caught.value.operation_name).error_shapes}:
        assert caught.type.__name__ == name
    else:
        assert name in COMMON_ERRORS | SIGNING_ERRORS
    return name


def documented(action, member, pattern):
    """The numbers that a pattern finds in the model's documentation of an action, or of a member of its request."""
    operation = MODEL.operation_model(action)
    markup = (operation.input_shape.members[member] if member else operation).documentation
    text = " ".join(html.unescape(re.sub("<[^>]+>", "", markup)).split())
    return [int(number.replace(",", "")) for number in re.search(pattern, text).groups()]


def md5(data):
    return hashlib.md5(data).hexdigest()


def md5_of_attributes(attributes):
    def sized(data):
        return len(data).to_bytes(4, "big") + data

    encoded = b""
    for name, attribute in sorted(attributes.items()):
        encoded += sized(name.encode()) + sized(attribute["DataType"].encode())
        if "BinaryValue" in attribute:
            encoded += b"\x02" + sized(attribute["BinaryValue"])
        else:
            encoded += b"\x01" + sized(attribute["StringValue"].encode())
    return md5(encoded)


def test_send_receive_and_delete(sqs, url):
    assert sqs.get_queue_url(QueueName="jobs")["QueueUrl"] == create(sqs, "jobs") == url
    body = 'a "job"\n\tü 🦀'
    sent = sqs.send_message(QueueUrl=url, MessageBody=body)
    assert counts(sqs, url) == [1, 0, 0]
    [message] = receive(sqs, url, VisibilityTimeout=600)
    assert (message["MessageId"], message["Body"]) == (sent["MessageId"], body)
    assert message["MD5OfBody"] == sent["MD5OfMessageBody"] == md5(body.encode())
    assert (receive(sqs, url), counts(sqs, url)) == ([], [0, 1, 0])
    sqs.delete_message(QueueUrl=url, ReceiptHandle=message["ReceiptHandle"])
    assert counts(sqs, url) == [0, 0, 0]
    sqs.delete_queue(QueueUrl=url)
    assert refusal(sqs.get_queue_url, QueueName="jobs") == "QueueDoesNotExist"


def test_a_long_poll_waits_for_a_message(sqs, url):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(receive, sqs, url, WaitTimeSeconds=20)
        assert receive(sqs, create(sqs, "idle"), WaitTimeSeconds=1) == []
        sqs.send_message(QueueUrl=url, MessageBody="late")
        assert bodies(waiting.result(PATIENCE)) == ["late"]


def test_a_change_of_visibility_brings_a_message_back(sqs, url):
    sqs.send_message(QueueUrl=url, MessageBody="job")
    [first] = receive(sqs, url, VisibilityTimeout=600)
    hide(sqs, url, first, 0)
    [second] = receive(sqs, url, VisibilityTimeout=600)
    hide(sqs, url, second, 1)
    [third] = receive(sqs, url, WaitTimeSeconds=20)
    assert [message["Attributes"]["ApproximateReceiveCount"] for message in (first, second, third)] == ["1", "2", "3"]


def test_deleting_with_a_stale_receipt_succeeds_and_changes_nothing(sqs, url):
    sqs.send_message(QueueUrl=url, MessageBody="job")
    [stale] = receive(sqs, url, VisibilityTimeout=0)
    [current] = receive(sqs, url, VisibilityTimeout=600, WaitTimeSeconds=20)
    sqs.delete_message(QueueUrl=url, ReceiptHandle=stale["ReceiptHandle"])
    assert counts(sqs, url) == [0, 1, 0]
    request = {"QueueUrl": url, "ReceiptHandle": stale["ReceiptHandle"], "VisibilityTimeout": 0}
    assert refusal(sqs.change_message_visibility, **request) == "MessageNotInflight"
    for _ in range(2):
        sqs.delete_message(QueueUrl=url, ReceiptHandle=current["ReceiptHandle"])
        assert counts(sqs, url) == [0, 0, 0]


def test_each_entry_of_a_batch_has_its_own_outcome(sqs, url):
    def outcomes(answer):
        assert all(entry["SenderFault"] and entry["Message"] for entry in answer["Failed"])
        return [entry["Id"] for entry in answer["Successful"]], {it["Id"]: it["Code"] for it in answer["Failed"]}

    entries = [
        {"Id": "a", "MessageBody": "one"},
        {"Id": "b", "MessageBody": "\x00"},
        {"Id": "c", "MessageBody": "two"},
        {"Id": "d", "MessageBody": "late", "DelaySeconds": 901},
    ]
    sent = sqs.send_message_batch(QueueUrl=url, Entries=entries)
    assert outcomes(sent) == (["a", "c"], {"b": "InvalidMessageContents", "d": "InvalidParameterValue"})
    assert [entry["MD5OfMessageBody"] for entry in sent["Successful"]] == [md5(b"one"), md5(b"two")]
    one, two = receive(sqs, url, VisibilityTimeout=600)
    assert [one["MessageId"], two["MessageId"]] == [entry["MessageId"] for entry in sent["Successful"]]

    bad = {"Id": "bad", "ReceiptHandle": "nonsense"}
    expected = (["good"], {"bad": "ReceiptHandleIsInvalid"})
    entries = [bad, {"Id": "good", "ReceiptHandle": one["ReceiptHandle"]}]
    assert outcomes(sqs.delete_message_batch(QueueUrl=url, Entries=entries)) == expected
    entries = [{**it, "VisibilityTimeout": 0} for it in (bad, {"Id": "good", "ReceiptHandle": two["ReceiptHandle"]})]
    assert outcomes(sqs.change_message_visibility_batch(QueueUrl=url, Entries=entries)) == expected
    assert (counts(sqs, url), bodies(receive(sqs, url))) == ([1, 0, 0], ["two"])


def test_a_bad_batch_is_refused_whole(sqs, url):
    most, size = documented("SendMessageBatch", None, r"up to (\d+) messages.*? ([\d,]+) bytes")

    def batch(ids, body="x"):
        return {"QueueUrl": url, "Entries": [{"Id": str(name), "MessageBody": body} for name in ids]}

    assert refusal(sqs.send_message_batch, **batch([])) == "EmptyBatchRequest"
    assert refusal(sqs.send_message_batch, **batch(range(most + 1))) == "TooManyEntriesInBatchRequest"
    assert refusal(sqs.send_message_batch, **batch("aa")) == "BatchEntryIdsNotDistinct"
    assert refusal(sqs.send_message_batch, **batch("a!")) == "InvalidBatchEntryId"
    assert refusal(sqs.send_message_batch, **batch("ab", "x" * (size // 2 + 1))) == "BatchRequestTooLong"
    uneven = batch("a", "x" * (size + 1))["Entries"] + batch("b")["Entries"]
    assert refusal(sqs.send_message_batch, QueueUrl=url, Entries=uneven) == "BatchRequestTooLong"
    assert counts(sqs, url) == [0, 0, 0]
    sqs.send_message_batch(**batch(range(most)))
    sqs.send_message_batch(**batch("ab", "x" * (size // 2)))
    assert counts(sqs, url) == [most + 2, 0, 0]


def test_typed_attributes_return_unchanged_with_their_checksum(sqs, url):
    attributes = {
        "count": {"DataType": "Number.long", "StringValue": "9007199254740993"},
        "blob": {"DataType": "Binary", "BinaryValue": bytes(range(256))},
        "Label": {"DataType": "String", "StringValue": "ü"},
    }
    sent = sqs.send_message(QueueUrl=url, MessageBody="typed", MessageAttributes=attributes)
    [message] = receive(sqs, url, MessageAttributeNames=["All"], VisibilityTimeout=600)
    assert message["MessageAttributes"] == attributes
    assert message["MD5OfMessageAttributes"] == sent["MD5OfMessageAttributes"] == md5_of_attributes(attributes)

    hide(sqs, url, message, 0)
    [message] = receive(sqs, url, MessageAttributeNames=["blob"], VisibilityTimeout=600)
    assert message["MessageAttributes"] == {"blob": attributes["blob"]}
    assert message["MD5OfMessageAttributes"] == md5_of_attributes({"blob": attributes["blob"]})

    sent = sqs.send_message(QueueUrl=url, MessageBody="plain")
    [message] = receive(sqs, url, MessageAttributeNames=["All"])
    assert not {"MessageAttributes", "MD5OfMessageAttributes"} & {*sent, *message}


def test_a_fifo_queue_drops_duplicates(sqs):
    url = create(sqs, "jobs.fifo", FifoQueue="true")
    request = {"QueueUrl": url, "MessageGroupId": "g"}
    assert refusal(sqs.send_message, MessageBody="x", **request) == "InvalidParameterValue"
    assert refusal(sqs.send_message, QueueUrl=url, MessageBody="x", MessageDeduplicationId="1") == "MissingParameter"
    first, again = (sqs.send_message(MessageBody=body, MessageDeduplicationId="1", **request) for body in "ab")
    assert first["MessageId"] == again["MessageId"]
    sqs.set_queue_attributes(QueueUrl=url, Attributes={"ContentBasedDeduplication": "true"})
    for body in "ccd":
        sqs.send_message(MessageBody=body, **request)
    messages = receive(sqs, url)
    assert bodies(messages) == ["a", "c", "d"]
    numbers = [int(message["Attributes"]["SequenceNumber"]) for message in messages]
    assert int(first["SequenceNumber"]) == numbers[0] < numbers[1] < numbers[2]

    sqs.delete_message(QueueUrl=url, ReceiptHandle=messages[0]["ReceiptHandle"])
    sqs.send_message(MessageBody="e", MessageDeduplicationId="1", **request)
    assert sum(counts(sqs, url)) == 2


def test_a_repeated_receive_attempt_gets_the_same_messages(sqs):
    url = create(sqs, "jobs.fifo", FifoQueue="true", ContentBasedDeduplication="true", VisibilityTimeout="600")
    for body in "ab":
        sqs.send_message(QueueUrl=url, MessageBody=body, MessageGroupId="g")
    first, again, other = (
        sqs.receive_message(QueueUrl=url, MaxNumberOfMessages=10, ReceiveRequestAttemptId=attempt).get("Messages")
        for attempt in "112"
    )
    assert (bodies(first), again, other) == (["a", "b"], first, None)


def test_a_group_in_flight_holds_back_only_itself(sqs):
    url = create(sqs, "jobs.fifo", FifoQueue="true", ContentBasedDeduplication="true", VisibilityTimeout="600")
    for body in ("a1", "a2", "b1"):
        sqs.send_message(QueueUrl=url, MessageBody=body, MessageGroupId=body[0])
    [first] = receive(sqs, url, MaxNumberOfMessages=1)
    assert (first["Body"], first["Attributes"]["MessageGroupId"]) == ("a1", "a")
    assert bodies(receive(sqs, url)) == ["b1"]
    sqs.delete_message(QueueUrl=url, ReceiptHandle=first["ReceiptHandle"])
    assert bodies(receive(sqs, url)) == ["a2"]


def test_a_group_waits_for_its_extended_first_message_and_returns_in_order(sqs):
    url = create(sqs, "jobs.fifo", FifoQueue="true", ContentBasedDeduplication="true")
    for body in "123":
        sqs.send_message(QueueUrl=url, MessageBody=body, MessageGroupId="g")
    messages = receive(sqs, url, VisibilityTimeout=2)
    assert bodies(messages) == ["1", "2", "3"]
    hide(sqs, url, messages[0], 600)
    eventually(lambda: counts(sqs, url) == [2, 1, 0])
    assert receive(sqs, url) == []
    hide(sqs, url, messages[0], 1)
    assert bodies(receive(sqs, url, WaitTimeSeconds=20)) == ["1", "2", "3"]


def test_a_redrive_policy_moves_a_message_out_and_a_task_moves_it_back(sqs):
    dead = create(sqs, "dead")
    arn = attributes_of(sqs, dead)["QueueArn"]
    policy = {"deadLetterTargetArn": arn, "maxReceiveCount": 2}
    url = create(sqs, "jobs", RedrivePolicy=json.dumps(policy))
    assert json.loads(attributes_of(sqs, url)["RedrivePolicy"]) == policy
    assert sqs.list_dead_letter_source_queues(QueueUrl=dead)["queueUrls"] == [url]
    sent = sqs.send_message(QueueUrl=url, MessageBody="poison")
    for _ in range(2):
        [message] = receive(sqs, url)
        hide(sqs, url, message, 0)
    assert receive(sqs, url) == []
    [message] = receive(sqs, dead)
    assert (message["MessageId"], message["Body"]) == (sent["MessageId"], "poison")
    assert message["Attributes"]["DeadLetterQueueSourceArn"] == attributes_of(sqs, url)["QueueArn"]
    hide(sqs, dead, message, 0)

    assert sqs.start_message_move_task(SourceArn=arn)["TaskHandle"]
    [task] = sqs.list_message_move_tasks(SourceArn=arn)["Results"]
    assert (task["Status"], task["ApproximateNumberOfMessagesMoved"]) == ("COMPLETED", 1)
    [message] = receive(sqs, url)
    assert (message["Body"], message["Attributes"]["ApproximateReceiveCount"]) == ("poison", "1")
    assert counts(sqs, dead) == [0, 0, 0]


def test_without_a_redrive_policy_a_message_keeps_returning(sqs, url):
    sqs.send_message(QueueUrl=url, MessageBody="job")
    for attempt in range(1, 13):
        [message] = receive(sqs, url)
        assert message["Attributes"]["ApproximateReceiveCount"] == str(attempt)
        hide(sqs, url, message, 0)


def test_a_purge_deletes_visible_leased_and_delayed_messages(sqs, url):
    for delay in (0, 0, 900):
        sqs.send_message(QueueUrl=url, MessageBody="job", DelaySeconds=delay)
    receive(sqs, url, MaxNumberOfMessages=1, VisibilityTimeout=600)
    assert counts(sqs, url) == [1, 1, 1]
    sqs.purge_queue(QueueUrl=url)
    assert (counts(sqs, url), receive(sqs, url)) == ([0, 0, 0], [])


def test_tags(sqs):
    url = sqs.create_queue(QueueName="jobs", tags={"team": "a", "old": "x"})["QueueUrl"]
    sqs.tag_queue(QueueUrl=url, Tags={"team": "b", "new": "ü"})
    sqs.untag_queue(QueueUrl=url, TagKeys=["old"])
    assert sqs.list_queue_tags(QueueUrl=url)["Tags"] == {"team": "b", "new": "ü"}
    sqs.untag_queue(QueueUrl=url, TagKeys=["team", "new"])
    assert "Tags" not in sqs.list_queue_tags(QueueUrl=url)


def test_queues_are_listed_by_prefix_and_in_pages(sqs):
    urls = [create(sqs, name) for name in ("a", "b1", "b2", "b3", "b4", "b5", "c")]
    assert sqs.list_queues()["QueueUrls"] == urls
    assert "QueueUrls" not in sqs.list_queues(QueueNamePrefix="B")
    pages = sqs.get_paginator("list_queues").paginate(QueueNamePrefix="b", PaginationConfig={"PageSize": 2})
    assert [page["QueueUrls"] for page in pages] == [urls[1:3], urls[3:5], urls[5:6]]


def test_wrong_unknown_and_revoked_credentials_are_refused(daemon, sqs, url):
    daemon.cli("user", "add", "ana", "--role", "worker")
    key, secret = daemon.credentials("ana")
    request = {"QueueUrl": url, "MessageBody": "job"}
    assert refusal(daemon.sqs(key, "wrong").send_message, **request) == "SignatureDoesNotMatch"
    assert refusal(daemon.sqs("UNKNOWN", secret).send_message, **request) == "InvalidClientTokenId"
    ana = daemon.sqs(key, secret)
    ana.send_message(**request)
    daemon.cli("queue", "credentials", "ana", "--revoke")
    assert refusal(ana.send_message, **request) == "InvalidClientTokenId"
    assert counts(sqs, url) == [1, 0, 0]


def test_a_user_without_rights_sees_and_changes_nothing(daemon, sqs, url):
    sqs.send_message(QueueUrl=url, MessageBody="job")
    daemon.cli("user", "add", "sensor", "--role", "device")
    sensor = daemon.sqs(*daemon.credentials("sensor"))
    assert refusal(sensor.create_queue, QueueName="own") == "AccessDeniedException"
    assert refusal(sensor.send_message, QueueUrl=url, MessageBody="job") == "AccessDeniedException"
    for call in (sensor.receive_message, sensor.get_queue_attributes, sensor.purge_queue, sensor.delete_queue):
        assert refusal(call, QueueUrl=url) == "AccessDeniedException"
    assert "QueueUrls" not in sensor.list_queues()
    assert (sqs.list_queues()["QueueUrls"], counts(sqs, url)) == ([url], [1, 0, 0])


def test_queue_attributes_have_the_defaults_and_ranges_of_the_model(sqs, url):
    for name in (
        "DelaySeconds",
        "MaximumMessageSize",
        "MessageRetentionPeriod",
        "ReceiveMessageWaitTimeSeconds",
        "VisibilityTimeout",
    ):
        pattern = rf"{name} – .*?An integer from ([\d,]+) .*?to ([\d,]+) .*?Default: ([\d,]+)"
        least, most, default = documented("CreateQueue", "Attributes", pattern)
        assert attributes_of(sqs, url)[name] == str(default), name
        for value in (least, most):
            sqs.set_queue_attributes(QueueUrl=url, Attributes={name: str(value)})
            assert attributes_of(sqs, url)[name] == str(value), name
        for value in (least - 1, most + 1, "many"):
            error = refusal(sqs.set_queue_attributes, QueueUrl=url, Attributes={name: str(value)})
            assert (error, attributes_of(sqs, url)[name]) == ("InvalidAttributeValue", str(most)), name

    [default] = documented("CreateQueue", "Attributes", r"maxReceiveCount – .*?Default: (\d+)")
    policy = json.dumps({"deadLetterTargetArn": attributes_of(sqs, url)["QueueArn"]})
    source = create(sqs, "source", RedrivePolicy=policy)
    assert json.loads(attributes_of(sqs, source)["RedrivePolicy"])["maxReceiveCount"] == default


def test_requests_have_the_limits_of_the_model(sqs, url):
    def check_range(call, action, member, **request):
        least, most = documented(action, member, r"(\d+) to (\d+)")
        for value in (least - 1, most + 1):
            assert refusal(call, **request, **{member: value}) == "InvalidParameterValue", member
        for value in (most, least):
            call(**request, **{member: value})

    def check_length(call, action, member, pattern, **request):
        [most] = documented(action, member, pattern)
        assert refusal(call, **request, **{member: "x" * (most + 1)}) == "InvalidParameterValue", member
        call(**request, **{member: "x" * most})

    check_range(sqs.list_queues, "ListQueues", "MaxResults")
    check_range(sqs.receive_message, "ReceiveMessage", "MaxNumberOfMessages", QueueUrl=url)
    check_range(sqs.send_message, "SendMessage", "DelaySeconds", QueueUrl=url, MessageBody="job")
    check_length(sqs.create_queue, "CreateQueue", "QueueName", r"up to (\d+) characters")
    check_length(sqs.send_message, "SendMessage", "MessageBody", r"([\d,]+) bytes", QueueUrl=url)
    check_length(sqs.send_message, "SendMessage", "MessageGroupId", r"(\d+) characters", QueueUrl=url, MessageBody="x")
    assert counts(sqs, url) == [3, 0, 1]

    messages = sqs.receive_message(QueueUrl=url)["Messages"]
    assert [len(messages)] == documented("ReceiveMessage", "MaxNumberOfMessages", r"Default: (\d+)")
    handle = {"QueueUrl": url, "ReceiptHandle": messages[0]["ReceiptHandle"]}
    check_range(sqs.change_message_visibility, "ChangeMessageVisibility", "VisibilityTimeout", **handle)


def test_errors_have_the_names_of_the_model(sqs, url):
    missing, arn = f"{url}-missing", attributes_of(sqs, url)["QueueArn"]
    for call in (sqs.receive_message, sqs.get_queue_attributes, sqs.list_queue_tags, sqs.purge_queue, sqs.delete_queue):
        assert refusal(call, QueueUrl=missing) == "QueueDoesNotExist"
    for name, call, request in [
        ("QueueDoesNotExist", sqs.send_message, {"QueueUrl": missing, "MessageBody": "job"}),
        ("QueueNameExists", sqs.create_queue, {"QueueName": "jobs", "Attributes": {"DelaySeconds": "1"}}),
        ("InvalidParameterValue", sqs.create_queue, {"QueueName": "no spaces"}),
        ("InvalidAttributeName", sqs.create_queue, {"QueueName": "new", "Attributes": {"Colour": "red"}}),
        ("InvalidAttributeName", sqs.get_queue_attributes, {"QueueUrl": url, "AttributeNames": ["Colour"]}),
        ("InvalidMessageContents", sqs.send_message, {"QueueUrl": url, "MessageBody": "\ufffe"}),
        ("MissingParameter", sqs.send_message, {"QueueUrl": url, "MessageBody": ""}),
        ("ReceiptHandleIsInvalid", sqs.delete_message, {"QueueUrl": url, "ReceiptHandle": "nonsense"}),
        ("ResourceNotFoundException", sqs.start_message_move_task, {"SourceArn": f"{arn}-missing"}),
        ("ResourceNotFoundException", sqs.cancel_message_move_task, {"TaskHandle": "1"}),
        ("UnsupportedOperation", sqs.remove_permission, {"QueueUrl": url, "Label": "all"}),
    ]:
        assert refusal(call, **request) == name
    assert (sqs.list_queues()["QueueUrls"], counts(sqs, url)) == ([url], [0, 0, 0])
