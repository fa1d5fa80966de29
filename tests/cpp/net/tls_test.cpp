#include <gmock/gmock.h>

#include "net/sessions.h"
#include "roundel/error.h"

namespace roundel::net {
namespace {

std::string sealed_by(Tls& tls, std::string_view plain) {
  tls.seal(std::as_bytes(std::span(plain)));
  return std::exchange(tls.output(), {});
}

std::string opened_by(Tls& tls, std::string_view sealed) {
  ConstBytes input = std::as_bytes(std::span(sealed));
  std::string plain(sealed.size() + Tls::kRecord, '\0');
  plain.resize(tls.open(input, std::as_writable_bytes(std::span(plain))));
  return plain;
}

TEST(Tls, AHelloHoldsOnlyForItsOwnSecretAndGreeting) {
  const Greeting greeting = make_greeting(1);
  const auto answer = [&](std::string_view secret, const Greeting& heard) {
    Tls caller(secret, heard, Purpose{});
    Tls listener("secret", greeting, std::nullopt);
    caller.shake({});
    return pass(caller, listener);
  };
  EXPECT_EQ(answer("secret", greeting), Tls::Progress::kWaiting);
  EXPECT_EQ(answer("other", greeting), Tls::Progress::kRefused);
  EXPECT_EQ(answer("secret", make_greeting(1)), Tls::Progress::kRefused);
}

TEST(Tls, AnyAlteredByteIsAnErrorOrLeavesTheRecordUnfinished) {
  const std::size_t size = sealed_by(*shake_hands().caller, "weights").size();
  for (std::size_t i = 0; i < size; ++i) {
    const Sessions ends = shake_hands();
    std::string sealed = sealed_by(*ends.caller, "weights");
    EXPECT_THAT(sealed, testing::Not(testing::HasSubstr("weights")));
    sealed[i] = static_cast<char>(sealed[i] ^ 1);
    try {
      EXPECT_EQ(opened_by(*ends.listener, sealed), "") << i;
      EXPECT_TRUE(ends.listener->is_within_record()) << i;
    } catch (const Error&) {
      EXPECT_TRUE(ends.listener->has_failed());
    }
  }
}

TEST(Tls, ARecordCannotBeReplayedOrSentBack) {
  const Sessions ends = shake_hands();
  const std::string sealed = sealed_by(*ends.caller, "once");
  EXPECT_EQ(opened_by(*ends.listener, sealed), "once");
  EXPECT_FALSE(ends.listener->is_within_record());
  EXPECT_THROW(opened_by(*ends.listener, sealed), Error);
  EXPECT_THROW(opened_by(*ends.caller, sealed), Error);
}

TEST(Tls, TheKeyChangesAfterSoManyRecords) {
  const Sessions ends = shake_hands(3);
  std::vector<std::size_t> sizes;
  for (int i = 0; i < 5; ++i) {
    const std::string sealed = sealed_by(*ends.caller, "step");
    EXPECT_EQ(opened_by(*ends.listener, sealed), "step");
    sizes.push_back(sealed.size());
  }
  EXPECT_THAT(sizes, testing::ElementsAre(sizes[0], sizes[0], sizes[0], testing::Gt(sizes[0]), sizes[0]));
}

}  // namespace
}  // namespace roundel::net
