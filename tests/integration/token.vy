# pragma version ^0.4
"""
@notice As much of USDC as x402 needs: balances, and transfers by EIP-3009. Anyone may mint.
"""

event Transfer:
    sender: indexed(address)
    receiver: indexed(address)
    amount: uint256

DOMAIN: constant(bytes32) = keccak256(
    "EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"
)
AUTHORIZATION: constant(bytes32) = keccak256(
    "TransferWithAuthorization(address from,address to,uint256 value,uint256 validAfter,uint256 validBefore,bytes32 nonce)"
)

balanceOf: public(HashMap[address, uint256])
authorizationState: public(HashMap[address, HashMap[bytes32, bool]])


@external
def mint(owner: address, amount: uint256):
    self.balanceOf[owner] += amount


@external
def transferWithAuthorization(
    payer: address, payee: address, amount: uint256, after: uint256, before: uint256,
    nonce: bytes32, v: uint8, r: bytes32, s: bytes32,
):
    assert after < block.timestamp and block.timestamp < before, "authorization is expired"
    assert not self.authorizationState[payer][nonce], "authorization is used"
    domain: bytes32 = keccak256(
        abi_encode(DOMAIN, keccak256("USD Coin"), keccak256("2"), chain.id, self)
    )
    signed: bytes32 = keccak256(
        abi_encode(AUTHORIZATION, payer, payee, amount, after, before, nonce)
    )
    digest: bytes32 = keccak256(concat(b"\x19\x01", domain, signed))
    assert ecrecover(digest, v, r, s) == payer, "invalid signature"
    assert self.balanceOf[payer] >= amount, "transfer amount exceeds balance"
    self.authorizationState[payer][nonce] = True
    self.balanceOf[payer] -= amount
    self.balanceOf[payee] += amount
    log Transfer(sender=payer, receiver=payee, amount=amount)
