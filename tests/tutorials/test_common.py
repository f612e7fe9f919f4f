from common import greedy_returns, gym_envs


def test_a_second_evaluation_starts_from_fresh_observations():
    env, seen = gym_envs("CartPole-v1", 8, seed=0), []

    def policy(step):
        seen.append(step["observation"].clone())
        return env.rand_action(step)

    assert len(greedy_returns(env, policy).unique()) > 1
    seen.clear()
    greedy_returns(env, policy)
    assert seen[0].abs().max() <= 0.05  # CartPole's starting range
