#include "net/message.h"

#include <gmock/gmock.h>

#include "net/connection.h"
#include "net/socket.h"
#include "runtime/protocol.h"

namespace roundel::net {
namespace {

runtime::Announcement sample() {
  const Request request{Kind::kAllreduce, "name", {{DType::kInt16, {2, 3}}}, ReduceOp::kMax, 0.5};
  return {9, 4, {runtime::Signature::of(request, 0)}};
}

TEST(Message, RecordsSurviveTheWire) {
  const std::string bytes = encode(Topic::kAnnounce, sample());
  Reader reader(bytes);
  EXPECT_EQ(reader.read<Topic>(), Topic::kAnnounce);
  const auto announcement = reader.read<runtime::Announcement>();
  EXPECT_EQ(announcement.requests.at(0).key.name, "name");
  EXPECT_THAT(announcement.requests.at(0).tensors.at(0).shape, testing::ElementsAre(2, 3));
  EXPECT_EQ(encode(Topic::kAnnounce, announcement), bytes);
}

TEST(Message, EveryTruncationIsRefused) {
  const std::string bytes = encode(Topic::kAnnounce, sample()).substr(1);
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THROW(Reader(std::string_view(bytes).substr(0, size)).read<runtime::Announcement>(), Error)
        << size;
  }
  EXPECT_THROW(Reader("\xff\xff\xff\xff").read<std::string>(), Error);
}

TEST(Connection, CarriesMessagesLargerThanTheSocketsBuffer) {
  auto [first, second] = socket_pair();
  Connection sender{Stream(std::move(first))};
  Connection receiver{Stream(std::move(second))};
  const std::vector<std::string> sent{std::string(1 << 20, 'a'), "", "b"};
  for (const std::string& message : sent) sender.send(message);
  std::vector<std::string> received;
  while (receiver.open()) {
    if (sender.flush()) sender.close(Clock::now());
    while (auto message = receiver.receive()) received.push_back(*message);
  }
  EXPECT_TRUE(received == sent);
}

TEST(Connection, RefusesAnOversizedLength) {
  auto [first, second] = socket_pair();
  send_some(first, bytes_of(std::uint32_t{kMaxMessageSize + 1}));
  EXPECT_THROW(Connection(Stream(std::move(second))).receive(), Error);
}

}  // namespace
}  // namespace roundel::net
